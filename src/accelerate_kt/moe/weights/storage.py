"""What a weight holds in each lazy state, and ways to read it that leave it in that state."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from accelerate_kt.kernels.grouped_gemm import upcast_expert
from accelerate_kt.moe.weights.lazy import storage_of
from accelerate_kt.moe.weights.states import State, WeightStorage
from accelerate_kt.quantization.base import Format, QuantizedTensor, Weights
from accelerate_kt.quantization.registry import StorageFormat, format_name
from accelerate_kt.utils.digest import Parts
from accelerate_kt.utils.log import announce


class Provenance(NamedTuple):
    """Where a source's values come from. Two sources with the same one have the same values."""

    folder: str  # the checkpoint's
    name: str  # the parameter's, in the model that was loaded
    fingerprint: str  # of the files, and of how they are read


class Source(Protocol):
    """A parameter's matrices in a checkpoint's files. The weight of a `ModuleList` expert is one matrix."""

    dtype: torch.dtype  # that holds every value exactly
    format: Format | None  # if `read_quantized` can give them as they are stored
    provenance: Provenance

    def read(self, expert: int) -> Tensor:
        """Read one expert's [rows, columns], in `dtype`."""

    def read_quantized(self, expert: int) -> QuantizedTensor:
        """Read one expert's [rows, columns], in `format`."""


class SomeExperts:
    """A source of some of another source's experts, numbered from 0."""

    def __init__(self, source: Source, experts: Sequence[int]) -> None:
        self._source, self._experts, self.dtype, self.format = source, experts, source.dtype, source.format
        self.provenance = source.provenance._replace(fingerprint=f"{source.provenance.fingerprint} {list(experts)}")

    def read(self, expert: int) -> Tensor:
        return self._source.read(self._experts[expert])

    def read_quantized(self, expert: int) -> QuantizedTensor:
        return self._source.read_quantized(self._experts[expert])


@dataclasses.dataclass(eq=False, kw_only=True)
class OnDisk(WeightStorage):
    """A weight that is still in the checkpoint's files."""

    state = State.ON_DISK
    source: Source
    files: Hashable  # equal on ranks that have opened the very same files

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        return self.source.read(expert)

    def values(self) -> Tensor:
        _say_that_weights_are_read_whole()
        return super().values()


@functools.cache
def _say_that_weights_are_read_whole() -> None:
    announce(
        "An expert weight is used outside the engine before `prepare`, so it is read whole, in the model's type. To "
        "load in less memory, leave experts alone until then."
    )


@dataclasses.dataclass(eq=False, kw_only=True)
class Downcast(WeightStorage):
    """A weight in a smaller floating-point type than its parameter's, or one that is mapped and not quantized."""

    state = State.DOWNCAST
    matrices: Tensor  # [local experts, rows, columns]
    digest_parts: Parts

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        return self.matrices[expert]


@dataclasses.dataclass(eq=False, kw_only=True)
class Overlaid(Downcast):
    """A state dict's view of a whole stack, of which `matrices` has the experts that train and `rest` all others."""

    rows: dict[int, int]  # of `matrices`, by expert
    rest: Tensor

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        stack, row = (self.matrices, self.rows[expert]) if expert in self.rows else (self.rest, expert)
        return stack.detach()[row] if (storage := storage_of(stack)) is None else storage.read(row)


@dataclasses.dataclass(eq=False, kw_only=True)
class Quantized(WeightStorage):
    """A weight in integers or small floats, with scales."""

    state = State.QUANTIZED
    matrices: QuantizedTensor  # [local experts, rows, columns]
    digest_parts: Parts  # of the values from which they were made

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        return upcast_expert(self.matrices, expert, dtype)


def on_disk_storage(tensor: Tensor) -> OnDisk | None:
    """Return a weight's storage if it is on disk."""
    return storage if isinstance(storage := storage_of(tensor), OnDisk) else None


def quantized_storage(tensor: Tensor) -> Quantized | None:
    """Return a weight's storage if it is quantized."""
    return storage if isinstance(storage := storage_of(tensor), Quantized) else None


def compact_storage(tensor: Tensor) -> Downcast | Quantized | None:
    """Return a weight's storage if it is downcast or quantized."""
    return storage if isinstance(storage := storage_of(tensor), Downcast | Quantized) else None


def storage_format(tensor: Tensor) -> StorageFormat:
    """Return the format in which a weight is held. For one on disk, that is its parameter's dtype."""
    weights = tensor if (storage := compact_storage(tensor)) is None else storage.matrices
    return weights.format if isinstance(weights, QuantizedTensor) else weights.dtype


def choose_format(parameter: Tensor, requested: StorageFormat | None, trains: bool) -> StorageFormat:
    """Return the format to store a weight in: the one that the user requested, or the smallest that loses nothing."""
    if quantized_storage(parameter) or (compact_storage(parameter) and not trains):
        present = storage_format(parameter)
    elif (storage := on_disk_storage(parameter)) and not trains:
        dtypes = (storage.source.dtype, *storage.earlier_dtypes, storage.dtype)
        is_lossless = all(torch.promote_types(dtypes[0], dtype) == dtype for dtype in dtypes)
        present = storage.source.format or (dtypes[0] if is_lossless else storage.dtype)
    else:
        present = parameter.dtype
    if trains and isinstance(requested, torch.dtype):
        return parameter.dtype
    return present if requested is None or format_name(present) == format_name(requested) else requested


def local_weights(parameter: Tensor) -> Weights:
    """Return this rank's [local experts, rows, columns] as they are stored, for the grouped GEMM."""
    if storage := compact_storage(parameter):
        return storage.matrices
    local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
    return local[None] if local.ndim == 2 else local.view(local.shape)


def dequantized(tensor: Tensor) -> Tensor:
    """Return a plain copy of a downcast or quantized weight, and any other tensor itself."""
    return tensor if (storage := compact_storage(tensor)) is None else like_shard(storage.values(), tensor)


def like_shard(values: Tensor, like: Tensor) -> Tensor:
    """Wrap this rank's `values` as its part of a tensor that is sharded like `like`, if that is a DTensor."""
    if not isinstance(like, DTensor):
        return values
    return DTensor.from_local(values, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
