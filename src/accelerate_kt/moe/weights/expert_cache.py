"""`kt_expert_cache`: frozen experts in their storage format, in files that are mapped instead of loaded.

Each layer has one file with all its experts, so that any number of ranks can map their parts. It holds the tensors,
each starting on a page, then a JSON footer, then the footer's length in 8 bytes. docs/large-models.md has the rules.
"""

import dataclasses
import errno
import json
import math
import mmap
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from accelerate_kt.moe.weights.convert import convert, require_alike
from accelerate_kt.moe.weights.memory_check import Formats
from accelerate_kt.moe.weights.prefetch import Bytes
from accelerate_kt.moe.weights.storage import OnDisk, on_disk_storage
from accelerate_kt.quantization.base import Format, QuantizedTensor, Weights
from accelerate_kt.quantization.registry import StorageFormat, bytes_per_weight, format_name
from accelerate_kt.utils.digest import Parts
from accelerate_kt.utils.log import announce, progress_bar

VERSION = 1
_ALIGNMENT = 4096
_BLOCK_FIELDS = ("columns", "block_rows", "block_columns", "is_transposed")

Entry = dict[str, Any]  # what the footer says of one weight


@dataclasses.dataclass(frozen=True)
class CachedWeight:
    """One parameter's experts in a mapped file. The mapping is private, so nothing can write to the file."""

    memory: mmap.mmap
    entry: Entry
    format: StorageFormat

    def bytes_of(self, experts: range) -> list[Bytes]:
        """Return views of the bytes of these experts: their values, and their scales if they have any."""
        sizes = [math.prod(each["shape"]) * _dtype(each).itemsize for each in self.entry["tensors"]]
        return [
            np.frombuffer(self.memory, np.uint8, size * len(experts), each["offset"] + size * experts.start)
            for each, size in zip(self.entry["tensors"], sizes, strict=True)
        ]

    def take(self, experts: range) -> tuple[Weights, Parts]:
        """Return what `convert` would for these experts, without reading them."""
        values, *scales = (
            torch.from_numpy(view).view(_dtype(each)).view(len(experts), *each["shape"])
            for each, view in zip(self.entry["tensors"], self.bytes_of(experts), strict=True)
        )
        parts = {tuple(start): value for start, value in self.entry["digest"] if start[0] in experts}
        if isinstance(self.format, Format):
            return QuantizedTensor(self.format, values, scales[0], **self.entry["blocks"]), parts
        return values, parts


def open_cache(folder: Path, layers: Sequence[Formats]) -> dict[nn.Parameter, CachedWeight]:
    """Map each layer's weights, which are on disk, from `folder`, after writing the files that are missing or stale.

    Ranks and jobs share that work: each writes the layers that no other is writing, and then waits for the rest.
    """
    files = [_LayerFile(folder, weights) for weights in layers]
    try:
        if missing := [file for file in files if not file.open()]:
            _require_space(missing)
            announce(f"Frozen experts are written to {missing[0].path.parent}, from where later jobs map them.")
            with progress_bar("Caching experts", sum(file.matrices for file in missing), "matrix") as bar:
                for waits in (False, True):
                    missing = [file for file in missing if not file.open_or_write(waits, bar.update)]
    except OSError as error:
        if error.errno is None:  # about the checkpoint, and in our own words
            raise
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, such as caches of other models," if is_full else "Make it a writable folder,"
        raise OSError(
            f"The expert cache in {folder} cannot be written: {error.strerror}. {remedy} or name another folder in "
            "`kt_expert_cache`. The layers that were finished are kept."
        ) from error
    return {parameter: weight for file in files for parameter, weight in file.weights.items()}


class _LayerFile:
    """The file of one layer. Its name says what it is for, and its footer what it was made from."""

    def __init__(self, folder: Path, formats: Formats) -> None:
        self._formats = formats
        self._storages = [storage for parameter in formats if (storage := on_disk_storage(parameter))]
        first = self._storages[0].source.provenance
        purpose = [_purpose(*pair) for pair in zip(self._storages, formats.values(), strict=True)]
        fingerprints = [storage.source.provenance.fingerprint for storage in self._storages]
        self._key = _hashed([first.folder, purpose, fingerprints])
        model = next(
            (part for part in Path(first.folder).parts if part.startswith("models--")), Path(first.folder).name
        )
        name = f"{first.name.rpartition('.')[0]}.{format_name(next(iter(formats.values())))}"
        self.path = folder / _file_name(model, first.folder) / f"{_file_name(name, purpose)}.experts"
        self.partial = self.path.with_suffix(".partial")
        self.matrices = sum(storage.shape[:-2].numel() for storage in self._storages)
        self.nbytes = sum(parameter.numel() * bytes_per_weight(format) for parameter, format in formats.items())
        self.weights: dict[nn.Parameter, CachedWeight] = {}

    def open(self) -> bool:
        """Map the file if it is whole, of this version, and made from these very weights. Return whether it is."""
        try:
            with self.path.open("rb") as stream:
                memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
            end = len(memory) - 8 - int.from_bytes(memory[-8:], "little")
            footer = json.loads(memory[end:-8]) if end > 0 and memory[end : end + 2] == b'{"' else {}
        except (FileNotFoundError, ValueError):
            return False
        if [footer.get(name) for name in ("version", "key", "size")] != [VERSION, self._key, end]:
            return False
        if sys.platform == "linux":
            with suppress(OSError):  # a kernel may have no huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)  # which halves the CPU time of reading
        for (parameter, format), entry in zip(self._formats.items(), footer["weights"], strict=True):
            self.weights[parameter] = CachedWeight(memory, entry, format)
        return True

    def open_or_write(self, waits: bool, progress: Callable[[], object]) -> bool:
        """Map the file, after writing it unless another process has. Return False if one is at it, unless `waits`."""
        with suppress(filelock.Timeout), filelock.FileLock(self.path.with_suffix(".lock"), blocking=waits):
            if not self.open():
                self._write(progress)
                if not self.open():
                    raise OSError(f"{self.path} changed as it was written. Put `kt_expert_cache` on a local disk.")
            return True
        return False

    def _write(self, progress: Callable[[], object]) -> None:
        self.path.unlink(missing_ok=True)  # to make room. A job that has mapped it keeps its values.
        try:
            with self.partial.open("wb") as stream:
                entries = [_append(stream, *pair, progress) for pair in self._formats.items()]
                size = stream.seek(0, os.SEEK_END)
                footer = json.dumps({"version": VERSION, "key": self._key, "size": size, "weights": entries}).encode()
                stream.write(footer + len(footer).to_bytes(8, "little"))
                stream.flush()
                os.fsync(stream.fileno())
            self.partial.replace(self.path)
        finally:
            self.partial.unlink(missing_ok=True)


def _append(stream: BinaryIO, parameter: nn.Parameter, format: StorageFormat, progress: Callable[[], object]) -> Entry:
    """Convert a parameter into the end of the file, with one expert in memory at a time."""
    experts = parameter.shape[:-2].numel()
    first, digest = convert(parameter, range(1), format, progress)
    places, end = [], stream.seek(0, os.SEEK_END)
    for tensor in _tensors(first):
        offset = -(-end // _ALIGNMENT) * _ALIGNMENT
        places.append({"offset": offset, "dtype": str(tensor.dtype), "shape": tensor.shape[1:]})
        end = offset + experts * tensor.nbytes
    for expert in range(experts):
        weights, parts = convert(parameter, range(expert, expert + 1), format, progress) if expert else (first, {})
        if isinstance(first, QuantizedTensor) and isinstance(weights, QuantizedTensor):
            require_alike(first, weights)
        digest |= parts
        for place, tensor in zip(places, _tensors(weights), strict=True):
            stream.seek(place["offset"] + expert * tensor.nbytes)  # type: ignore[operator]
            stream.write(tensor.view(torch.uint8).numpy().data)
    blocks = {name: getattr(first, name) for name in _BLOCK_FIELDS if isinstance(first, QuantizedTensor)}
    return {"tensors": places, "blocks": blocks, "digest": list(digest.items())}


def _tensors(weights: Weights) -> list[Tensor]:
    return [weights.values, weights.scales] if isinstance(weights, QuantizedTensor) else [weights]


def _dtype(place: Entry) -> torch.dtype:
    return vars(torch)[place["dtype"].removeprefix("torch.")]


def _purpose(storage: OnDisk, format: StorageFormat) -> object:
    """Describe what is made of a source: its name, its shape, the casts that round it, and the format."""
    casts = dict.fromkeys((*storage.earlier_dtypes, storage.dtype))
    rounding = [str(dtype) for dtype in casts if torch.promote_types(storage.source.dtype, dtype) != dtype]
    return storage.source.provenance.name, storage.shape, rounding, format_name(format), format is storage.source.format


def _hashed(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def _file_name(label: str, identity: object) -> str:
    return re.sub(r"[^\w.-]", "_", label)[:60] + f"-{_hashed(identity)[:12]}"


def _require_space(missing: list[_LayerFile]) -> None:
    """Raise before hours of work if the files cannot fit. Stale ones, and what others have written since, count."""
    (folder := missing[0].path.parent).mkdir(parents=True, exist_ok=True)
    free, needed = shutil.disk_usage(folder).free, sum(file.nbytes for file in missing)
    for path in [path for file in missing for path in (file.partial, file.path)]:
        with suppress(FileNotFoundError):
            needed -= path.stat().st_size
    if needed > free:
        raise OSError(errno.ENOSPC, f"it needs {needed / 1e9:,.1f} GB more, and the disk has {free / 1e9:,.1f} GB free")
