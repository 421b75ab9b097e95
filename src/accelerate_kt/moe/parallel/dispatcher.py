"""Sending tensors between ranks, with gradients.

Dispatching tokens to the ranks that hold their experts, and combining the results.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.kernels.precision import require_first_order

T = TypeVar("T")


class Exchange:
    """The all-to-alls of one pass through one expert layer.

    An empty tensor links each to the next. The backward pass therefore runs every one of them on every rank, in
    reverse order, even on a rank that has no use for what it received. Otherwise the other ranks would hang.
    """

    def __init__(self, ranks: ExpertParallelGroup, layer_name: str, tokens_on_device: bool = False) -> None:
        self.ranks = ranks
        self.token_group = dist.group.WORLD if tokens_on_device else ranks.group
        self._layer_name = layer_name
        self.link = torch.empty(0, device="cpu")

    def agree(self, request: T, needs_grad: bool = False) -> list[T]:
        """Every rank's request, once all are known to be at this layer."""
        place = f"`{self._layer_name}` {'with' if torch.is_grad_enabled() else 'without'} gradients"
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

    def _send(
        self, rows: Tensor, group: Any, sent: Sequence[int], received: Sequence[int], grad_scale: float
    ) -> Tensor:
        result, self.link = _AllToAll.apply(rows, self.link, group, list(sent), list(received), grad_scale)
        return result

    # FSDP2 averages gradients over ranks, while an expert sums over every rank's tokens. So between these two
    # calls, and only there, gradients are divided by the number of ranks.
    def to_experts(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return self._send(rows, self.token_group, sent, received, self.ranks.size)

    def from_experts(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return self._send(rows, self.token_group, sent, received, 1 / self.ranks.size)

    def precede(self, values: T) -> T:
        """Make `values` depend on the whole exchange so far, for when they may not use the last rows received."""
        if not self.link.requires_grad:
            return values
        return tree_map(lambda leaf: _After.apply(leaf, self.link) if holds_float_tensor(leaf) else leaf, values)


def holds_float_tensor(values: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree_leaves(values))


def all_to_all(rows: Tensor, group: dist.ProcessGroup | None, sent: list[int], received: list[int]) -> Tensor:
    """`Exchange.send`, without gradients."""
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, link: Tensor, group: Any, sent: list[int], received: list[int], grad_scale: float
    ) -> Any:
        ctx.way_back, ctx.grad_scale = (group, received, sent), grad_scale
        return all_to_all(rows, group, sent, received), torch.empty_like(link)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, link: Tensor) -> Any:
        require_first_order()
        grad_rows = all_to_all(grad, *ctx.way_back).mul_(ctx.grad_scale) if grad.is_floating_point() else None
        return grad_rows, link, None, None, None, None


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, link: Tensor) -> Tensor:
        # Checkpointing replays a forward pass from the first use of a saved tensor, and only up to the last one
        # saved. Saving one here makes every rank replay the whole exchange, before any part of its backward.
        ctx.save_for_backward(link)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (link,) = ctx.saved_tensors
        return grad, torch.zeros_like(link)


class TokenDispatcher:
    """The routes of one pass. A token goes once to each rank that holds any of its experts. All calls are collective.

    It records no gradients: `dispatch` and `combine` are each other's backward pass, and the kernel calls them so.
    """

    def __init__(
        self,
        exchange: Exchange,
        choices: Tensor,
        num_experts: int,
        device: torch.device,
        needs_grad: bool,
        objection: str | None,
    ) -> None:
        """`choices` is [tokens, top_k], on the host. `device` is where the tokens are. All raise any `objection`."""
        self.exchange, ranks = exchange, exchange.ranks
        parts = ranks.parts(num_experts)
        rows_by_rank = [((choices >= p.start) & (choices < p.stop)).any(1).nonzero().flatten() for p in parts]
        rows, self._sent = torch.cat(rows_by_rank), [len(rows) for rows in rows_by_rank]
        replies = exchange.agree((self._sent, objection), needs_grad)
        for rank, (_, theirs) in enumerate(replies):
            if theirs:
                raise ValueError(f"On rank {rank}, {theirs}")
        self._received = [counts[ranks.rank] for counts, _ in replies]
        self._rows, self._tokens = rows.to(device), len(choices)
        received = all_to_all(choices.index_select(0, rows), ranks.group, self._sent, self._received)
        self.local_choices = received - parts[ranks.rank].start  # numbered from this rank's first expert

    def dispatch(self, values: Tensor) -> Tensor:
        """From a row for each of this rank's tokens, to a row for each token that its experts serve."""
        return all_to_all(values.index_select(0, self._rows), self.exchange.token_group, self._sent, self._received)

    def combine(self, values: Tensor) -> Tensor:
        """The way back. The rows that several ranks return for one token are summed."""
        returned = all_to_all(values, self.exchange.token_group, self._received, self._sent)
        return values.new_zeros(self._tokens, values.shape[1]).index_add_(0, self._rows, returned)
