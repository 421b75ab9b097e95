"""Listing the tensors in any layout of files, and reading them one at a time."""

import functools
import json
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from accelerate_kt.checkpoint import storage
from accelerate_kt.checkpoint.storage import map_weights_file
from accelerate_kt.loading.files import Stored, Tensors, open_shards
from accelerate_kt.utils.weight_files import read_index


def held(tensor: Tensor) -> Stored:
    return Stored(tensor.shape, tensor.dtype, lambda: tensor)


def read_json(path: Path) -> dict[str, Any]:
    with _blaming(path):
        if not isinstance(value := json.loads(path.read_bytes()), dict):
            raise ValueError("it does not hold a JSON object")
    return value


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Keys keep their order, since in PEFT's patterns the first match wins."""
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def tensors_in(path: Path) -> Tensors:
    """`path` is a safetensors file or an index of them, a file of torch's, or a distributed checkpoint's folder."""
    if path.suffix == ".json":
        index = read_index(path)
        return open_shards([str(path.parent / shard) for shard in sorted(set(index.values()))], index)
    if path.suffix == ".safetensors":
        return open_shards([str(path)], {})
    with _blaming(path):
        return _distributed(path) if path.is_dir() else mapped(path)


def mapped(path: Path) -> Tensors:
    """One file, opened once. That suits an adapter's many small tensors, but what is read stays mapped."""
    with _blaming(path):
        return {name: held(value) for name, value in map_weights_file(path).items() if isinstance(value, Tensor)}


def _distributed(folder: Path) -> Tensors:
    reader = storage.SafeReader(folder)
    entries: dict[str, Any] = reader.metadata.state_dict_metadata

    @functools.lru_cache(1)  # stacked experts are asked for once for each expert
    def read(key: str) -> Tensor:
        values = {key: torch.empty(entries[key].size, dtype=entries[key].properties.dtype)}
        with _blaming(folder), warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load(values, storage_reader=reader, planner=storage.SafePlanner(), no_dist=True)
        return values[key]

    return {
        key.removeprefix("model."): Stored(entry.size, entry.properties.dtype, functools.partial(read, key))
        for key, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    damage = (SafetensorError, dcp.CheckpointException, pickle.UnpicklingError, EOFError)
    try:
        yield
    except (*damage, OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} cannot be read: {cause.rstrip('.')}. Restore it from a good copy.") from error
