"""Listing the tensors in a model's safetensors files, each with a function that reads it later."""

import itertools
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

from accelerate_kt.kernels.grouped_gemm import upcast_expert
from accelerate_kt.loading.decompress import decompressed
from accelerate_kt.quantization.base import CheckpointFormat, QuantizedTensor
from accelerate_kt.quantization.registry import Settings, formats_of, needs_decompressing
from accelerate_kt.utils.paths import require_inside

_QUANTIZATION_SUFFIXES = (
    *("_scale_inv", "weight_scale", "weight_scale_2", "weight_global_scale", ".qscale_weight", "pre_quant_scale"),
    *("weight_packed", "weight_zero_point", "weight_g_idx", "input_scale", "_blocks"),
)
# Beside a quantized weight, for servers that quantize activations and the KV cache too. Training does not.
_ACTIVATION_SCALES = ("input_scale", "input_global_scale", "activation_scale", "qscale_act", "k_scale", "v_scale")
_MAPPED_BYTES = 2**25  # that are read through one memory map
_REMEDY = "Download or copy it again."


class StoredTensor(NamedTuple):
    """A checkpoint's tensor that has not been read yet."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]  # do not write into the result
    read_quantized: Callable[[], QuantizedTensor] | None = None  # if it is quantized
    format: CheckpointFormat | None = None
    experts: tuple["StoredTensor", ...] = ()  # if it is a stack that the files hold in parts

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


Tensors = dict[str, StoredTensor]


def open_shards(files: Sequence[str], index: Mapping[str, str]) -> Tensors:
    """List the files' tensors from their headers, and refuse a damaged file. `index` maps each tensor to its file."""
    require_inside(set(index.values()), "The checkpoint's index")
    tensors: Tensors = {}
    memory_map = _MemoryMap()
    for file in files:
        try:
            tensors |= _Shard(file, memory_map).tensors()
        except FileNotFoundError as error:
            raise FileNotFoundError(f"The checkpoint's shard {file} is missing. {_REMEDY}") from error
        except SafetensorError as error:
            raise OSError(f"The checkpoint's shard {file} is cut short or damaged ({error}). {_REMEDY}") from error
    if absent := [name for name in index if name not in tensors]:
        raise OSError(
            f"The checkpoint's shard {index[absent[0]]} lacks `{absent[0]}`, which its index lists. {_REMEDY}"
        )
    return tensors


def decoded(tensors: Tensors, settings: Settings, dtype: torch.dtype, remedy: str) -> tuple[Tensors, str | None]:
    """Give each quantized weight one tensor that is read as `dtype`, and name the experts' format, if there is one.

    `settings` is the checkpoint's `quantization_config`. `remedy` ends the errors that reading raises later. What no
    format explains is left for `first_unreadable`.
    """
    if needs_decompressing(settings):
        return decompressed(tensors, settings, dtype), f"compressed-tensors' {settings.get('format')}"
    formats = _formats_in(tensors, settings)
    return _dequantized(tensors, formats, dtype, remedy), formats[0].name if formats else None


def _formats_in(tensors: Tensors, settings: Settings) -> list[CheckpointFormat]:
    """Return the formats of a checkpoint with this `quantization_config`, or none if it is not quantized.

    Older exports of ModelOpt have no such settings in config.json, so they are known by their tensors.
    """
    has_fp8 = any(stored.dtype == torch.float8_e4m3fn for stored in tensors.values())
    if not settings and has_fp8 and any(key.endswith(_QUANTIZATION_SUFFIXES) for key in tensors):
        settings = {"quant_algo": "NVFP4" if any(key.endswith("weight_scale_2") for key in tensors) else "FP8"}
    return formats_of(settings) if settings else []


def _dequantized(tensors: Tensors, formats: Sequence[CheckpointFormat], dtype: torch.dtype, remedy: str) -> Tensors:
    result = dict(tensors)
    for (first, stored), format in itertools.product(tensors.items(), formats):
        if stored.dtype in format.dtypes and len(stored.shape) > 1 and (found := format.find(first, tensors)):
            name, keys = found
            read_quantized = partial(_read_quantized, format, name, [result.pop(key) for key in keys], remedy)
            read = partial(_read_dequantized, read_quantized, dtype)
            result[name] = StoredTensor(torch.Size(format.shape(stored.shape)), dtype, read, read_quantized, format)
            for scale in _ACTIVATION_SCALES:
                result.pop(f"{name.removesuffix('.weight')}.{scale}", None)
                result.pop(f"{name}_{scale}", None)
    return result


def first_unreadable(tensors: Tensors) -> str | None:
    """Name a tensor that still belongs to some quantization. Skipped, or read as numbers, it makes the model wrong."""
    for key, stored in tensors.items():
        is_bytes = stored.dtype.itemsize == 1 and len(stored.shape) > 1 and stored.dtype != torch.bool
        if is_bytes or key.endswith(_QUANTIZATION_SUFFIXES):
            return key
    return None


def _read_quantized(format: CheckpointFormat, name: str, parts: list[StoredTensor], remedy: str) -> QuantizedTensor:
    try:
        return format.view(*(part.read() for part in parts))
    except ValueError as error:
        raise ValueError(f"The checkpoint's `{name}` cannot be decoded: {error}. {remedy}") from error


def _read_dequantized(read_quantized: Callable[[], QuantizedTensor], dtype: torch.dtype) -> Tensor:
    """Dequantize one matrix at a time, which takes little more memory than the result."""
    quantized = read_quantized()
    stack = quantized.map(lambda tensor: tensor.reshape(-1, *tensor.shape[-2:]))
    result = torch.empty(stack.shape, dtype=dtype, device="cpu")
    for expert, matrix in enumerate(result):
        matrix.copy_(upcast_expert(stack, expert, dtype))
    return result.view(quantized.shape)


class _Extent(NamedTuple):
    """Where a tensor lies in its file."""

    start: int  # in bytes, from the start of the file
    stop: int
    shape: torch.Size
    dtype: torch.dtype


class _MemoryMap:
    """Maps one file at a time, and anew after a while, since pages that were read stay in this process until then.

    safetensors would parse the whole header each time, so reading a file would take the square of its tensors.
    """

    def __init__(self) -> None:
        self._lock, self._path, self._bytes = threading.Lock(), "", 0  # Transformers reads on several threads
        self._file: Any = None  # an `UntypedStorage`, for which torch's annotations are wrong

    def read(self, path: str, size: int, extent: _Extent) -> Tensor:
        with self._lock:
            if self._file is None or path != self._path or self._bytes > _MAPPED_BYTES:
                self._file, self._path, self._bytes = torch.UntypedStorage.from_file(path, False, size), path, 0
            raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._file[extent.start : extent.stop])
            self._bytes += len(raw)
            if len(raw) > _MAPPED_BYTES:
                self._file = None
        if not len(raw):
            return torch.empty(extent.shape, dtype=extent.dtype, device="cpu")
        return (raw.clone() if extent.start % extent.dtype.itemsize else raw).view(extent.dtype).view(extent.shape)


class _Shard:
    """One safetensors file. It is kept open, since experts are read later, when the script may have removed it."""

    def __init__(self, path: str, memory_map: _MemoryMap) -> None:
        self._memory_map = memory_map
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._path, self._open_path = path, f"/dev/fd/{descriptor}" if os.name == "posix" else path
        self._when_opened = self._size_and_time()

    def tensors(self) -> Tensors:
        with safe_open(self._open_path, "pt") as file:
            mapped = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        with open(self._open_path, "rb") as stream:
            stream.seek(0)  # on macOS it shares the descriptor's position
            header, data = json.loads(stream.read(int.from_bytes(stream.read(8), "little"))), stream.tell()
        tensors = {}
        for name, tensor in mapped.items():
            start, stop = header[name]["data_offsets"]
            extent = _Extent(data + start, data + stop, tensor.shape, tensor.dtype)
            tensors[name] = StoredTensor(tensor.shape, tensor.dtype, partial(self._read, extent))
        return tensors

    def _read(self, extent: _Extent) -> Tensor:
        if self._size_and_time() != self._when_opened:
            raise OSError(f"{self._path} has changed since it was opened. Load the model again.")
        return self._memory_map.read(self._open_path, self._when_opened[0], extent)

    def _size_and_time(self) -> tuple[int, int]:
        status = os.stat(self._open_path)
        return status.st_size, status.st_mtime_ns
