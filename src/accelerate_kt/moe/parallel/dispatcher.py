"""Expert parallelism's all-to-alls: dispatching tokens to the ranks that hold their experts, and combining results."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.kernels.precision import require_first_order
from accelerate_kt.utils.timing import Span

T = TypeVar("T")


class Exchange:
    """The differentiable all-to-alls of one pass through one expert layer. Every method is collective.

    An empty tensor, `link`, chains each to the next in the autograd graph. So the backward pass runs every one of them
    on every rank, in reverse order, even on a rank that has no use for what it received. Otherwise the others would
    hang.
    """

    def __init__(self, ranks: ExpertParallelGroup, layer_name: str, tokens_on_device: bool = False) -> None:
        self.ranks, self._layer_name = ranks, layer_name
        self.token_group = dist.group.WORLD if tokens_on_device else ranks.group
        self.link = torch.empty(0, device="cpu")

    def agree(self, request: T, needs_grad: bool = False) -> list[T]:
        """Return every rank's `request`. Raises on all ranks unless all are at this layer, in the same grad mode."""
        place = f"`{self._layer_name}` {'with' if torch.is_grad_enabled() else 'without'} gradients"
        with Span("agree", "other_ranks"):
            replies = self.ranks.all_gather((place, needs_grad, request))
        if any(reply[0] != place for reply in replies):
            places = ", ".join(f"rank {rank} runs {reply[0]}" for rank, reply in enumerate(replies))
            raise RuntimeError(
                f"The ranks are out of step: {places}. Experts are split between ranks, so every rank must run the "
                "same forward passes, in evaluation and generation too."
            )
        if any(reply[1] for reply in replies) and not self.link.requires_grad:
            self.link = torch.empty(0, device="cpu", requires_grad=True)
        return [reply[2] for reply in replies]

    def send(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send `sent[r]` rows of a host tensor to each rank r, and return the `received[r]` rows from each."""
        return self._send(rows, self.ranks.group, sent, received, 1)

    def dispatch(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send tokens to their experts' ranks, as `send` does.

        FSDP2 averages gradients over ranks, while an expert sums over every rank's tokens. So between `dispatch` and
        `combine`, and only there, gradients are divided by the number of ranks.
        """
        return self._send(rows, self.token_group, sent, received, self.ranks.size)

    def combine(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send the experts' outputs back to their tokens' ranks, as `send` does."""
        return self._send(rows, self.token_group, sent, received, 1 / self.ranks.size)

    def precede(self, values: T) -> T:
        """Make the tensors in `values` depend on the whole exchange so far, even if they use none of its rows."""
        if not self.link.requires_grad:
            return values
        return tree_map(lambda leaf: _After.apply(leaf, self.link) if holds_float_tensor(leaf) else leaf, values)

    def _send(
        self,
        rows: Tensor,
        group: "dist.ProcessGroup | None",
        sent: Sequence[int],
        received: Sequence[int],
        scale: float,
    ) -> Tensor:
        result, self.link = _AllToAll.apply(rows, self.link, group, list(sent), list(received), scale)
        return result


class TokenDispatcher:
    """Moves the tokens of one pass through grouped experts. A token goes once to each rank that has any of its experts.

    `topk_ids` is [tokens, top_k], on the host, and `device` is where the tokens are. If any rank gives a
    `routing_error`, all raise it, and each rank's `load` comes along in `loads`. Every call is collective, and none
    records gradients: `dispatch` and `combine` are each other's backward pass, and the experts' autograd function
    calls them so.
    """

    def __init__(
        self,
        exchange: Exchange,
        topk_ids: Tensor,
        num_experts: int,
        device: torch.device,
        needs_grad: bool,
        routing_error: str | None,
        load: list[int],
    ) -> None:
        self.exchange, ranks = exchange, exchange.ranks
        parts = ranks.parts(num_experts)
        rows_by_rank = [((topk_ids >= p.start) & (topk_ids < p.stop)).any(1).nonzero().flatten() for p in parts]
        rows, self._sent = torch.cat(rows_by_rank), [len(rows) for rows in rows_by_rank]
        replies = exchange.agree((self._sent, routing_error, load), needs_grad)
        for rank, (_, error, _) in enumerate(replies):
            if error:
                raise ValueError(f"On rank {rank}, {error}")
        self._received = [counts[ranks.rank] for counts, _, _ in replies]
        self.loads = [theirs for _, _, theirs in replies]
        self._rows, self._tokens = rows.to(device), len(topk_ids)
        received = _all_to_all(topk_ids.index_select(0, rows), ranks.group, self._sent, self._received)
        self.local_ids = received - parts[ranks.rank].start  # [served, top_k], counted from this rank's first expert

    def dispatch(self, values: Tensor) -> Tensor:
        """Turn `values` [tokens, n], of this rank's tokens, into [served, n], of the tokens that its experts serve."""
        return _all_to_all(values.index_select(0, self._rows), self.exchange.token_group, self._sent, self._received)

    def combine(self, values: Tensor) -> Tensor:
        """Turn `values` [served, n] back into [tokens, n], summing the rows that several ranks return for a token."""
        returned = _all_to_all(values, self.exchange.token_group, self._received, self._sent)
        return values.new_zeros(self._tokens, values.shape[1]).index_add_(0, self._rows, returned)


def holds_float_tensor(values: object) -> bool:
    """Whether `values` is a floating-point tensor, or a nest of tuples, lists and dicts with one."""
    return any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree_leaves(values))


def _all_to_all(rows: Tensor, group: "dist.ProcessGroup | None", sent: list[int], received: list[int]) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    with Span("all_to_all", "other_ranks"):
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        link: Tensor,
        group: "dist.ProcessGroup | None",
        sent: list[int],
        received: list[int],
        grad_scale: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.way_back, ctx.grad_scale = (group, received, sent), grad_scale
        return _all_to_all(rows, group, sent, received), torch.empty_like(link)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, link: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        grad_rows = _all_to_all(grad, *ctx.way_back).mul_(ctx.grad_scale) if grad.is_floating_point() else None
        return grad_rows, link, None, None, None, None


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, link: Tensor) -> Tensor:
        # Checkpointing replays a forward pass from the first use of a saved tensor, and only up to the last one
        # saved. Saving one here makes every rank replay the whole exchange, before any part of its backward.
        ctx.save_for_backward(link)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (link,) = ctx.saved_tensors
        return grad, torch.zeros_like(link)
