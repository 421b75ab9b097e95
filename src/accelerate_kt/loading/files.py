"""A checkpoint's tensors, listed but not yet read. Quantized weights appear as the plain ones that they stand for.

Opening a model's safetensors files.
"""

import functools
import json
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from accelerate_kt.kernels.grouped_gemm import upcast_experts
from accelerate_kt.quantization.base import CheckpointFormat, QuantizedTensor
from accelerate_kt.utils.paths import require_inside

_UNREAD = ("_scale_inv", "weight_scale", "weight_packed", "weight_zero_point", "weight_g_idx", "input_scale", "_blocks")


class Stored(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]  # do not write into the result
    matrices: Callable[[], QuantizedTensor] | None = None  # if it is quantized

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


Tensors = dict[str, Stored]


def dequantized(tensors: Tensors, kind: CheckpointFormat, dtype: torch.dtype, remedy: str) -> Tensors:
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
    """A tensor that belongs to some quantization. Without it, or read as numbers, the model would be wrong."""
    for key, stored in tensors.items():
        if key.endswith(_UNREAD) or (
            stored.dtype.itemsize == 1 and len(stored.shape) > 1 and stored.dtype != torch.bool
        ):
            return key
    return None


def _matrices(kind: CheckpointFormat, name: str, parts: list[Stored], remedy: str) -> QuantizedTensor:
    try:
        return kind.matrices(*(part.read() for part in parts))
    except ValueError as error:
        raise ValueError(f"The checkpoint's `{name}` cannot be decoded: {error}. {remedy}") from error


def _decode(matrices: Callable[[], QuantizedTensor], dtype: torch.dtype) -> Tensor:
    stored = matrices()
    stack = stored.map(lambda tensor: tensor.reshape(-1, *tensor.shape[-2:]))
    return upcast_experts(stack, dtype).view(stored.shape)


_MAPPED_BYTES = 2**25
_REMEDY = "Download or copy it again."


class _Place(NamedTuple):
    start: int  # in bytes, from the start of the file
    stop: int
    shape: torch.Size
    dtype: torch.dtype


class _Mapping:
    """Maps one file at a time, and anew after a while, since pages that were read stay in this process until then.

    safetensors would parse the whole header each time, so reading a file would take the square of its tensors.
    """

    def __init__(self) -> None:
        self._lock, self._path, self._bytes = threading.Lock(), "", 0  # Transformers reads on several threads
        self._file: Any = None  # a storage

    def read(self, path: str, size: int, place: _Place) -> Tensor:
        with self._lock:
            if self._file is None or path != self._path or self._bytes > _MAPPED_BYTES:
                self._file, self._path, self._bytes = torch.UntypedStorage.from_file(path, False, size), path, 0
            raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._file[place.start : place.stop])
            self._bytes += len(raw)
            if len(raw) > _MAPPED_BYTES:
                self._file = None
        if not len(raw):
            return torch.empty(place.shape, dtype=place.dtype, device="cpu")
        return (raw.clone() if place.start % place.dtype.itemsize else raw).view(place.dtype).view(place.shape)


class _Shard:
    """Kept open, since experts are read later, when the script may have removed the file."""

    def __init__(self, path: str, mapping: _Mapping) -> None:
        self._mapping = mapping
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._path, self._open_path = path, f"/dev/fd/{descriptor}" if os.name == "posix" else path
        self._state = self._state_now()

    def _state_now(self) -> tuple[int, int]:
        status = os.stat(self._open_path)
        return status.st_size, status.st_mtime_ns

    def tensors(self) -> Tensors:
        with safe_open(self._open_path, "pt") as file:
            mapped = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        with open(self._open_path, "rb") as stream:
            stream.seek(0)  # on macOS it shares the descriptor's position
            header, data = json.loads(stream.read(int.from_bytes(stream.read(8), "little"))), stream.tell()
        tensors = {}
        for name, tensor in mapped.items():
            start, stop = header[name]["data_offsets"]
            place = _Place(data + start, data + stop, tensor.shape, tensor.dtype)
            tensors[name] = Stored(tensor.shape, tensor.dtype, partial(self._read, place))
        return tensors

    def _read(self, place: _Place) -> Tensor:
        if self._state_now() != self._state:
            raise OSError(f"{self._path} has changed since it was opened. Load the model again.")
        return self._mapping.read(self._open_path, self._state[0], place)


def open_shards(files: Sequence[str], index: Mapping[str, str]) -> Tensors:
    """Reads only their headers, which also show whether they are whole. `index` says which file has each tensor."""
    require_inside(set(index.values()), "The checkpoint's index")
    tensors: Tensors = {}
    mapping = _Mapping()
    for file in files:
        try:
            tensors |= _Shard(file, mapping).tensors()
        except FileNotFoundError as error:
            raise FileNotFoundError(f"The checkpoint's shard {file} is missing. {_REMEDY}") from error
        except SafetensorError as error:
            raise OSError(f"The checkpoint's shard {file} is cut short or damaged ({error}). {_REMEDY}") from error
    if absent := [name for name in index if name not in tensors]:
        raise OSError(
            f"The checkpoint's shard {index[absent[0]]} lacks `{absent[0]}`, which its index lists. {_REMEDY}"
        )
    return tensors
