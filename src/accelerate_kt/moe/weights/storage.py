"""What a stand-in can hold."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.kernels.grouped_gemm import upcast_expert
from accelerate_kt.moe.weights.lazy import LazyParameter, WeightStorage, storage_of
from accelerate_kt.quantization.base import Format, QuantizedTensor, Weights
from accelerate_kt.utils.digest import Parts
from accelerate_kt.utils.log import announce


class Source(Protocol):
    """A parameter's matrices in a checkpoint. A listed expert's weight is one matrix."""

    dtype: torch.dtype  # that holds every value
    format: Format | None  # if `packed` can give them as they are stored

    def read(self, expert: int) -> Tensor: ...

    def packed(self, expert: int) -> QuantizedTensor: ...


@dataclasses.dataclass(eq=False, kw_only=True)
class OnDisk(WeightStorage):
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
class Downcast(WeightStorage):
    """In a smaller floating type than was asked for."""

    matrices: Tensor  # this rank's
    digest_parts: Parts
    origin: OnDisk | None = None  # if it was rounded

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        return self.matrices[expert]


@dataclasses.dataclass(eq=False, kw_only=True)
class Quantized(WeightStorage):
    """As integers or small floats, with scales."""

    is_quantized = True
    matrices: QuantizedTensor  # this rank's
    digest_parts: Parts  # of the weights from which they were made
    origin: OnDisk | None = None  # from which a rank can read its part again

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        return upcast_expert(self.matrices, expert, dtype)


@functools.cache
def _say_that_weights_are_read_whole() -> None:
    announce(
        "An expert weight is used outside the engine before `prepare`, so it is read whole, in the model's type. To "
        "load in less memory, leave experts alone until then."
    )


def as_shard(local: Tensor, shape: torch.Size, ranks: ExpertParallelGroup) -> DTensor:
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, ranks.mesh, [Shard(0)], shape=shape, stride=strides)


def lazy_shard(content: WeightStorage, shape: torch.Size, ranks: ExpertParallelGroup) -> DTensor:
    """A DTensor of the type that was asked for, whose local tensor is a stand-in."""
    shard = as_shard(torch.empty((), dtype=content.dtype, device="cpu").expand(content.shape), shape, ranks)
    shard._local_tensor = LazyParameter(content, False)  # `from_local` would take a view, and so decode it
    return shard


def like_shard(values: Tensor, like: Tensor) -> Tensor:
    """This rank's `values`, as its part of a tensor that is spread like `like`."""
    if not isinstance(like, DTensor):
        return values
    return DTensor.from_local(values, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def on_disk_storage(tensor: Tensor) -> OnDisk | None:
    return content if isinstance(content := storage_of(tensor), OnDisk) else None


def quantized_storage(tensor: Tensor) -> Quantized | None:
    return content if isinstance(content := storage_of(tensor), Quantized) else None


def compact_storage(tensor: Tensor) -> Downcast | Quantized | None:
    return content if isinstance(content := storage_of(tensor), Downcast | Quantized) else None


def storage_format(tensor: Tensor) -> torch.dtype | Format:
    weights = tensor if (content := compact_storage(tensor)) is None else content.matrices
    return weights.format if isinstance(weights, QuantizedTensor) else weights.dtype


def dequantized(tensor: Tensor) -> Tensor:
    """A copy with ordinary values, if the tensor is narrowed or quantized. Otherwise the tensor itself."""
    return tensor if (content := compact_storage(tensor)) is None else like_shard(content.values(), tensor)


def local_weights(parameter: Tensor) -> Weights:
    """As the engine takes them: this rank's matrices."""
    if content := compact_storage(parameter):
        return content.matrices
    local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
    return local[None] if local.ndim == 2 else local.view(local.shape)
