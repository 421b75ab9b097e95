"""What a stand-in can hold."""

import dataclasses
import functools
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from accelerate_kt.digest import Parts
from accelerate_kt.experts.ranks import HostRanks
from accelerate_kt.experts.stand_ins import Content, content_of
from accelerate_kt.formats.format import Format
from accelerate_kt.formats.matrices import Matrices, Weights
from accelerate_kt.gemm.grouped import all_widened
from accelerate_kt.log import announce


class Source(Protocol):
    """A parameter's matrices in a checkpoint. A listed expert's weight is one matrix."""

    dtype: torch.dtype  # that holds every value
    format: Format | None  # if `packed` can give them as they are stored

    def read(self, expert: int) -> Tensor: ...

    def packed(self, expert: int) -> Matrices: ...


@dataclasses.dataclass(eq=False, kw_only=True)
class Unread(Content):
    """`prepare` reads this rank's part. Any other use reads it all, as stock loading would have."""

    source: Source
    earlier_types: tuple[torch.dtype, ...] = ()

    def read(self, expert: int) -> Tensor:
        """In no more bits than it needs."""
        values = self.source.read(expert)
        for dtype in (*self.earlier_types, self.dtype):
            values = values if torch.promote_types(values.dtype, dtype) == dtype else values.to(dtype)
        return values

    def values(self) -> Tensor:
        _say_that_weights_are_read_whole()
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for expert, matrix in enumerate(result.view(-1, *self.shape[-2:])):
            matrix.copy_(self.read(expert))
        return result

    def stays_after(self, is_write: bool) -> bool:
        return False

    def cast(self, dtype: torch.dtype) -> Self:
        return dataclasses.replace(self, dtype=dtype, earlier_types=(*self.earlier_types, self.dtype))


@dataclasses.dataclass(eq=False, kw_only=True)
class Narrowed(Content):
    """In a smaller floating type. Writing to it, or taking a view of it, widens it for good."""

    is_in_memory = True
    matrices: Tensor
    digest_parts: Parts
    origin: Unread | None = None  # if it was rounded

    def values(self) -> Tensor:
        return self.matrices.to(self.dtype, copy=True).view(self.shape)

    def stays_after(self, is_write: bool) -> bool:
        return False


@dataclasses.dataclass(eq=False, kw_only=True)
class Quantised(Content):
    """Reading it decodes a copy. Writing to it, as a merge does, widens it for good."""

    matrices: Matrices  # this rank's
    digest_parts: Parts  # of the weights from which they were made
    ranks: HostRanks | None = None  # between which a stack is split
    origin: Unread | None = None  # from which a rank can read its part again

    def values(self) -> Tensor:
        local = all_widened(self.matrices, self.dtype)
        return local.view(self.shape) if self.ranks is None else as_shard(local, self.shape, self.ranks)

    @property
    def guards_copies(self) -> bool:
        return self.ranks is None  # a DTensor cannot be an inference tensor

    def stays_after(self, is_write: bool) -> bool:
        if is_write and self.ranks is not None:
            raise RuntimeError(
                f"These experts are held as {self.matrices.format.name} and split between ranks, so they cannot be "
                "changed or sliced. Do that before `prepare`, or set `kt_expert_weight_format` to bf16."
            )
        return not is_write


@functools.cache
def _say_that_weights_are_read_whole() -> None:
    announce(
        "An expert weight is used outside the engine before `prepare`, so it is read whole, in the model's type. To "
        "load in less memory, leave experts alone until then. In place of `prepare_model_for_kbit_training`, call "
        "`model.gradient_checkpointing_enable()`."
    )


def as_shard(local: Tensor, shape: torch.Size, ranks: HostRanks) -> DTensor:
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, ranks.mesh, [Shard(0)], shape=shape, stride=strides)


def unread(tensor: Tensor) -> Unread | None:
    return content if isinstance(content := content_of(tensor), Unread) else None


def quantised(tensor: Tensor) -> Quantised | None:
    return content if isinstance(content := content_of(tensor), Quantised) else None


def compact(tensor: Tensor) -> Narrowed | Quantised | None:
    return content if isinstance(content := content_of(tensor), Narrowed | Quantised) else None


def form_of(tensor: Tensor) -> torch.dtype | Format:
    weights = tensor if (content := compact(tensor)) is None else content.matrices
    return weights.format if isinstance(weights, Matrices) else weights.dtype


def decoded(tensor: Tensor) -> Tensor:
    return tensor if (content := compact(tensor)) is None else content.values()


def local_weights(parameter: Tensor) -> Weights:
    """As the engine takes them: this rank's matrices."""
    if content := compact(parameter):
        return content.matrices
    local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
    return local[None] if local.ndim == 2 else local.view(local.shape)
