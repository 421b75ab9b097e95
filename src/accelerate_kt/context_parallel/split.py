"""Which tokens of a batch this rank runs, and sums over the ranks that run the others."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.utils.overriding import overridden

IGNORED_LABEL = -100


@dataclass(eq=False)
class Buffer:
    tensor: Tensor  # the caller's object. Inside the context it holds this rank's tokens.
    whole: Tensor
    dim: int
    fill: int = 0  # for places past the end of the sequence


@dataclass(eq=False)
class Split:
    # Not a context variable: on a GPU, checkpointed layers are recomputed on autograd's own thread.
    active: ClassVar["Split | None"] = None

    buffers: list[Buffer]
    places: Tensor  # where this rank's tokens are in the sequence. Those from `length` on are filler.
    length: int
    size: int
    group: Any = None
    ring_attention: Callable[..., Tensor] | None = None  # torch's, on an accelerator
    sums_losses: bool = True  # whether the caller of a model with `num_items_in_batch` adds up the ranks' losses

    # What the model's calls have told so far.
    forwards: int = 0  # that are running now
    is_first: bool = False
    mask: Tensor | None = None  # of the whole sequence, by token or by pair of tokens
    documents: Tensor | None = None
    stand_in_mask: Tensor | None = None  # given to a Transformers model in place of `mask`
    is_share: bool = False  # whether the loss is to be added to the other ranks'
    cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return len(self.places)

    def take(self, whole: Tensor, dim: int, fill: int = 0) -> Tensor:
        places = self.places.to(whole.device)
        part = whole.index_select(dim, places.clamp(max=self.length - 1))
        part.movedim(dim, -1).masked_fill_(places >= self.length, fill)
        return part

    def whole_of(self, name: str, tensor: Tensor, dim: int = -1) -> Tensor:
        """The whole sequence behind one of a model's arguments."""
        own = [buffer for buffer in self.buffers if buffer.tensor is tensor]
        for buffer in own or self.buffers:  # else it may be a copy, such as one on another device
            if buffer.tensor.shape == tensor.shape and torch.equal(
                self.take(buffer.whole, buffer.dim, buffer.fill).to(tensor), tensor
            ):
                return buffer.whole.to(tensor)
        if not own and tensor.shape[dim] == self.length:
            return tensor
        raise ValueError(
            f"`{name}` was made or changed inside the context parallel block, from a part of the sequence. Make it "
            "before the block, and list it in `buffers`."
        )

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks of one sequence, with gradients."""
        return _Total.apply(tensor, self.group)

    def gather(self, part: Tensor, dim: int) -> Tensor:
        """The whole sequence, in order, with gradients."""
        shape = [*part.shape[:dim], self.length + 1, *part.shape[dim + 1 :]]  # filler lands in the extra place
        places = self.places.to(part.device).clamp(max=self.length)
        return self.total(part.new_zeros(shape).index_add(dim, places, part)).narrow(dim, 0, self.length)

    def refuse_together(self, fault: str | None) -> None:
        """For faults that depend on the batch, which other ranks may not see."""
        raise_first(Ranks().all_gather(fault))


def raise_first(faults: Iterable[str | None]) -> None:
    for fault in filter(None, faults):
        raise ValueError(fault)


@contextmanager
def activated(split: Split) -> Iterator[None]:
    """Buffers get new storage. Resizing them in place, as torch does, would overwrite views of the same data."""
    before = [buffer.tensor.data for buffer in split.buffers]
    for buffer in split.buffers:
        buffer.tensor.data = split.take(buffer.whole, buffer.dim, buffer.fill)
    try:
        with overridden(Split, active=split):
            yield
    finally:
        for buffer, data in zip(split.buffers, before, strict=True):
            buffer.tensor.data = data


def shifted(labels: Tensor) -> Tensor:
    """Each place's label is the next token."""
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Total.apply(grad, ctx.group), None
