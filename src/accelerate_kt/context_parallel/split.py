"""The state of a context parallel block: which tokens this rank runs, and collectives with the other ranks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.utils.overriding import overridden

IGNORED_LABEL = -100


@dataclass(eq=False)
class Buffer:
    """A tensor with one entry for each token along `dim`, which the block splits."""

    tensor: Tensor  # the caller's object. Inside the context it holds this rank's tokens.
    whole: Tensor
    dim: int
    fill: int = 0  # for padding past the end of the sequence


@dataclass(eq=False)
class Split:
    """One batch's division among the ranks of a sequence. `Split.active` is that of the current block."""

    # Not a context variable: on a GPU, checkpointed layers are recomputed on autograd's own thread.
    active: ClassVar["Split | None"] = None

    buffers: list[Buffer]
    token_indices: Tensor  # [local_length], of this rank's tokens in the sequence. Those from `length` on are padding.
    length: int  # of the whole sequence
    num_ranks: int  # that share it
    group: dist.ProcessGroup | None = None
    ring_attention: Callable[..., Tensor] | None = None  # torch's, on an accelerator
    sums_losses: bool = True  # whether the caller of a model with `num_items_in_batch` adds up the ranks' losses

    # Set by the model's calls inside the block.
    running_forwards: int = 0
    is_first_call: bool = False  # of this model, so its labels are checked too
    mask: Tensor | None = None  # [batch, length] or [batch, heads, length, length]
    document_ids: Tensor | None = None  # [batch, length], if several are packed in a row
    placeholder_mask: Tensor | None = None  # all ones, given to a Transformers model in place of `mask`
    is_partial_loss: bool = False  # whether the loss is to be added to the other ranks'
    has_router_loss: bool = False  # whether one has been computed over the whole sequence
    modules_to_average: set[nn.Module] = field(default_factory=set)  # whose loss `complete_loss` is to average
    biases: dict[tuple[bool, torch.dtype], Tensor] = field(default_factory=dict)  # attention's, by causality and dtype

    @property
    def local_length(self) -> int:
        return len(self.token_indices)

    def local_part(self, whole: Tensor, dim: int, fill: int = 0) -> Tensor:
        """Select this rank's tokens along `dim`: `length` entries become `local_length`."""
        token_indices = self.token_indices.to(whole.device)
        part = whole.index_select(dim, token_indices.clamp(max=self.length - 1))
        part.movedim(dim, -1).masked_fill_(token_indices >= self.length, fill)
        return part

    def whole_of(self, name: str, tensor: Tensor, dim: int = -1) -> Tensor:
        """Return the whole sequence's tensor behind a model's argument, which may hold only this rank's tokens."""
        own = [buffer for buffer in self.buffers if buffer.tensor is tensor]
        for buffer in own or self.buffers:  # else it may be a copy, such as one on another device
            if buffer.tensor.shape == tensor.shape and torch.equal(
                self.local_part(buffer.whole, buffer.dim, buffer.fill).to(tensor), tensor
            ):
                return buffer.whole.to(tensor)
        if not own and tensor.shape[dim] == self.length:
            return tensor
        raise ValueError(
            f"`{name}` was made or changed inside the context parallel block, from a part of the sequence. Make it "
            "before the block, and list it in `buffers`."
        )

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks of the sequence, differentiably."""
        return _AllReduce.apply(tensor, self.group)

    def all_gather(self, part: Tensor, dim: int) -> Tensor:
        """Join the ranks' tokens in order along `dim`, differentiably: `local_length` entries become `length`."""
        shape = [*part.shape[:dim], self.length + 1, *part.shape[dim + 1 :]]  # padding lands in the extra row
        token_indices = self.token_indices.to(part.device).clamp(max=self.length)
        return self.all_reduce(part.new_zeros(shape).index_add(dim, token_indices, part)).narrow(dim, 0, self.length)

    def raise_on_all_ranks(self, error: str | None) -> None:
        """Raise on every rank if any has an error. It may depend on a batch that other ranks do not see."""
        raise_first(Ranks().all_gather(error))


def raise_first(errors: Iterable[str | None]) -> None:
    """Raise the first message that is not None as a `ValueError`."""
    for error in filter(None, errors):
        raise ValueError(error)


@contextmanager
def activated(split: Split) -> Iterator[None]:
    """Make `split` the active one inside the block, and point each buffer at this rank's tokens.

    The buffers get new storage. Resizing them in place, as torch does, would overwrite views of the same data.
    """
    before = [buffer.tensor.data for buffer in split.buffers]
    for buffer in split.buffers:
        buffer.tensor.data = split.local_part(buffer.whole, buffer.dim, buffer.fill)
    try:
        with overridden(Split, active=split):
            yield
    finally:
        for buffer, data in zip(split.buffers, before, strict=True):
            buffer.tensor.data = data


def shifted(labels: Tensor) -> Tensor:
    """Shift [..., tokens] labels to the left, so that each position holds the next token."""
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group), None
