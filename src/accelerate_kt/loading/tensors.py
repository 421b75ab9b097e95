"""A checkpoint's tensors, listed but not yet read. Quantised weights appear as the plain ones that they stand for."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_kt.formats.format import Published
from accelerate_kt.formats.matrices import Matrices
from accelerate_kt.gemm.grouped import all_widened

_UNREAD = ("_scale_inv", "weight_scale", "weight_packed", "weight_zero_point", "weight_g_idx", "input_scale", "_blocks")


class Stored(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]  # do not write into the result
    matrices: Callable[[], Matrices] | None = None  # if it is quantised

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


Tensors = dict[str, Stored]


def dequantised(tensors: Tensors, kind: Published, dtype: torch.dtype, remedy: str) -> Tensors:
    """Raises a `ValueError` whose text is a clause. `remedy` ends the errors that reading raises."""
    result = dict(tensors)
    for name in [key.removesuffix(kind.suffixes[-1]) for key in tensors if key.endswith(kind.suffixes[-1])]:
        if absent := [name + suffix for suffix in kind.suffixes if name + suffix not in tensors]:
            raise ValueError(f"`{absent[0]}` is missing")
        parts = [result.pop(name + suffix) for suffix in kind.suffixes]
        if parts[0].dtype not in kind.dtypes:
            raise ValueError(f"`{name}` is stored as {parts[0].dtype}")
        matrices = functools.partial(_matrices, kind, name, parts, remedy)
        read = functools.partial(_decode, matrices, dtype)
        result[name] = Stored(torch.Size(kind.shape(parts[0].shape)), dtype, read, matrices)
    return result


def first_unreadable(tensors: Tensors) -> str | None:
    """A tensor that belongs to some quantisation. Without it, or read as numbers, the model would be wrong."""
    for key, stored in tensors.items():
        if key.endswith(_UNREAD) or (
            stored.dtype.itemsize == 1 and len(stored.shape) > 1 and stored.dtype != torch.bool
        ):
            return key
    return None


def _matrices(kind: Published, name: str, parts: list[Stored], remedy: str) -> Matrices:
    try:
        return kind.matrices(*(part.read() for part in parts))
    except ValueError as error:
        raise ValueError(f"The checkpoint's `{name}` cannot be decoded: {error}. {remedy}") from error


def _decode(matrices: Callable[[], Matrices], dtype: torch.dtype) -> Tensor:
    stored = matrices()
    stack = stored.map(lambda tensor: tensor.reshape(-1, *tensor.shape[-2:]))
    return all_widened(stack, dtype).view(stored.shape)
