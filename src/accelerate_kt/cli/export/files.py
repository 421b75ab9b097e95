"""Reading the files that go into an export, and writing its output folder whole or not at all."""

import functools
import json
import pickle
import shutil
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from accelerate_kt.checkpoint import atomic, storage
from accelerate_kt.checkpoint.storage import map_weights_file
from accelerate_kt.loading.files import StoredTensor, Tensors, open_shards
from accelerate_kt.utils.paths import require_no_links
from accelerate_kt.utils.weight_files import read_index

# Remedies that several errors share.
OTHER_BASE = "Give the model that was trained as --base."
MERGE_IN_PEFT = "Load the model with its adapter in PEFT, and use `merge_and_unload` and `save_pretrained`."


def tensors_in(path: Path) -> Tensors:
    """List the tensors of a safetensors file or index, a torch file or a distributed checkpoint, to read lazily."""
    if path.suffix == ".json":
        index = read_index(path)
        return open_shards([str(path.parent / shard) for shard in sorted(set(index.values()))], index)
    if path.suffix == ".safetensors":
        return open_shards([str(path)], {})
    with _reading(path):
        return _distributed_tensors(path) if path.is_dir() else mapped_tensors(path)


def mapped_tensors(path: Path) -> Tensors:
    """List the tensors of one memory-mapped file. That suits an adapter's many small tensors, but they stay mapped."""
    with _reading(path):
        return {name: _as_stored(value) for name, value in map_weights_file(path).items() if isinstance(value, Tensor)}


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or raise a `ValueError` that names the file."""
    with _reading(path):
        if not isinstance(value := json.loads(path.read_bytes()), dict):
            raise ValueError("it does not hold a JSON object")
    return value


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Write a JSON object. Keys keep their order, since in PEFT's patterns the first match wins."""
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def require_new(folder: Path) -> None:
    """Refuse an output folder that exists, which also keeps it from being the source or the base."""
    if folder.is_symlink() or folder.exists():
        raise ValueError(f"{folder} already exists, and export never overwrites. Name a new folder.")


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder to write into, and commit it as `folder` if the block succeeds."""
    draft = atomic.draft_of(folder)
    require_no_links([draft.parent, draft.parent / ".lock"])
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(draft.parent / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise ValueError(f"Another export is writing {folder}. Wait for it, or name another folder.") from None
    with lock:
        yield from _drafting_alone(draft, folder)


def some_of(names: Sequence[str]) -> str:
    """Name the first of several tensors, and count the rest."""
    return f"`{names[0]}`" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _as_stored(tensor: Tensor) -> StoredTensor:
    return StoredTensor(tensor.shape, tensor.dtype, lambda: tensor)


def _distributed_tensors(folder: Path) -> Tensors:
    reader = storage.SafeReader(folder)
    entries: dict[str, Any] = reader.metadata.state_dict_metadata

    @functools.lru_cache(1)  # grouped experts are asked for once for each expert
    def read(key: str) -> Tensor:
        values = {key: torch.empty(entries[key].size, dtype=entries[key].properties.dtype)}
        with _reading(folder), warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load(values, storage_reader=reader, planner=storage.FlatPlanner(), no_dist=True)
        return values[key]

    return {
        key.removeprefix("model."): StoredTensor(entry.size, entry.properties.dtype, functools.partial(read, key))
        for key, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn any error from a damaged file into a `ValueError` that names the file."""
    damage = (SafetensorError, dcp.CheckpointException, pickle.UnpicklingError, EOFError)
    try:
        yield
    except (*damage, OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} cannot be read: {cause.rstrip('.')}. Restore it from a good copy.") from error


def _drafting_alone(draft: Path, folder: Path) -> Iterator[Path]:
    shutil.rmtree(draft, ignore_errors=True)  # what a killed export left
    # Schedulers end a job with SIGTERM, which would otherwise skip the cleanup.
    handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        draft.mkdir()
        yield draft
        for file in draft.iterdir():  # safetensors makes its files private, and a server may be another user
            file.chmod(draft.stat().st_mode & 0o666)
        require_new(folder)
        atomic.publish(draft, folder, ())
    finally:
        signal.signal(signal.SIGTERM, handler)
        shutil.rmtree(draft.parent, ignore_errors=True)
