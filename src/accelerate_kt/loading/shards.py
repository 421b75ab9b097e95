"""Opening a model's safetensors files."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from accelerate_kt.loading.tensors import Stored, Tensors

_MAPPED_BYTES = 2**25
_REMEDY = "Download or copy it again."


class _Mapping:
    """Pages that have been read stay in this process while their file is mapped, and mapping it again takes time."""

    def __init__(self) -> None:
        self._lock, self._path, self._bytes = threading.Lock(), "", 0  # Transformers reads on several threads
        self._file: Any = None

    def read(self, path: str, name: str) -> Tensor:
        with self._lock:
            if path != self._path or self._bytes > _MAPPED_BYTES:
                self._file, self._path, self._bytes = safe_open(path, "pt"), path, 0
            tensor = self._file.get_tensor(name)
            self._bytes += tensor.nbytes
            if tensor.nbytes > _MAPPED_BYTES:
                self._file, self._path = None, ""
        return tensor


class _Shard:
    """Kept open, since experts are read later, when the script may have removed the file."""

    def __init__(self, path: str, mapping: _Mapping) -> None:
        self._mapping = mapping
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._path, self._open_path = path, f"/dev/fd/{descriptor}"
        self._state = self._state_now()

    def _state_now(self) -> tuple[int, int]:
        status = os.stat(self._open_path)
        return status.st_size, status.st_mtime_ns

    def tensors(self) -> Tensors:
        with safe_open(self._open_path, "pt") as file:
            mapped = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return {name: Stored(tensor.shape, tensor.dtype, partial(self._read, name)) for name, tensor in mapped.items()}

    def _read(self, name: str) -> Tensor:
        if self._state_now() != self._state:
            raise OSError(f"{self._path} has changed since `from_pretrained`. Load the model again.")
        return self._mapping.read(self._open_path, name)


def open_shards(files: Sequence[str], index: Mapping[str, str]) -> Tensors:
    """Reads only their headers, which also show whether they are whole. `index` says which file has each tensor."""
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
