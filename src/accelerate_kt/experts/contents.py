"""What a stand-in can hold."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from accelerate_kt.digest import Parts
from accelerate_kt.experts.ranks import HostRanks
from accelerate_kt.experts.stand_ins import Content, StandIn, content_of
from accelerate_kt.formats.format import Format
from accelerate_kt.formats.matrices import Matrices, Weights
from accelerate_kt.gemm.grouped import widened
from accelerate_kt.log import announce


class Source(Protocol):
    """A parameter's matrices in a checkpoint. A listed expert's weight is one matrix."""

    dtype: torch.dtype  # that holds every value
    format: Format | None  # if `packed` can give them as they are stored

    def read(self, expert: int) -> Tensor: ...

    def packed(self, expert: int) -> Matrices: ...


@dataclasses.dataclass(eq=False, kw_only=True)
class Unread(Content):
    """Still in the checkpoint. `prepare` reads this rank's part; any other use reads it all, as stock loading does."""

    is_in_memory = False
    source: Source
    files: Hashable  # equal on ranks that have opened the very same files

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        return self.source.read(expert)

    def values(self) -> Tensor:
        _say_that_weights_are_read_whole()
        return super().values()


@dataclasses.dataclass(eq=False, kw_only=True)
class Narrowed(Content):
    """In a smaller floating type than was asked for."""

    matrices: Tensor  # this rank's
    digest_parts: Parts
    origin: Unread | None = None  # if it was rounded

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        return self.matrices[expert]


@dataclasses.dataclass(eq=False, kw_only=True)
class Quantised(Content):
    """As integers or small floats, with scales."""

    is_quantised = True
    matrices: Matrices  # this rank's
    digest_parts: Parts  # of the weights from which they were made
    origin: Unread | None = None  # from which a rank can read its part again

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        return widened(self.matrices, expert, dtype)


@functools.cache
def _say_that_weights_are_read_whole() -> None:
    announce(
        "An expert weight is used outside the engine before `prepare`, so it is read whole, in the model's type. To "
        "load in less memory, leave experts alone until then."
    )


def as_shard(local: Tensor, shape: torch.Size, ranks: HostRanks) -> DTensor:
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, ranks.mesh, [Shard(0)], shape=shape, stride=strides)


def lazy_shard(content: Content, shape: torch.Size, ranks: HostRanks) -> DTensor:
    """A DTensor of the type that was asked for, whose local tensor is a stand-in."""
    shard = as_shard(torch.empty((), dtype=content.dtype, device="cpu").expand(content.shape), shape, ranks)
    shard._local_tensor = StandIn(content, False)  # `from_local` would take a view, and so decode it
    return shard


def like_shard(values: Tensor, like: Tensor) -> Tensor:
    """This rank's `values`, as its part of a tensor that is spread like `like`."""
    if not isinstance(like, DTensor):
        return values
    return DTensor.from_local(values, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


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
    """A copy with ordinary values, if the tensor is narrowed or quantised. Otherwise the tensor itself."""
    return tensor if (content := compact(tensor)) is None else like_shard(content.values(), tensor)


def local_weights(parameter: Tensor) -> Weights:
    """As the engine takes them: this rank's matrices."""
    if content := compact(parameter):
        return content.matrices
    local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
    return local[None] if local.ndim == 2 else local.view(local.shape)
