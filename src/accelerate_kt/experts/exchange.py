"""Sending tensors between ranks, with gradients."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from accelerate_kt.experts.compute import require_first_order
from accelerate_kt.experts.ranks import HostRanks

T = TypeVar("T")


class Exchange:
    """The all-to-alls of one pass through one expert layer.

    An empty tensor links each to the next. The backward pass therefore runs every one of them on every rank, in
    reverse order, even on a rank that has no use for what it received. Otherwise the other ranks would hang.
    """

    def __init__(self, ranks: HostRanks, layer_name: str, tokens_on_device: bool = False) -> None:
        self.ranks = ranks
        self.token_group = dist.group.WORLD if tokens_on_device else ranks.group
        self._layer_name = layer_name
        self.link = torch.empty(0, device="cpu")

    def agree(self, request: T, needs_grad: bool = False) -> list[T]:
        """Every rank's request, once all are known to be at this layer."""
        place = f"`{self._layer_name}` {'with' if torch.is_grad_enabled() else 'without'} gradients"
        replies = self.ranks.share((place, needs_grad, request))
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
