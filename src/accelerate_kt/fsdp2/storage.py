"""Upstream's two FSDP checkpoint layouts, written and read for tensors on any mesh or on a single rank.

A full checkpoint is one file that rank 0 handles. A sharded one is a `torch.distributed.checkpoint` folder. Both are
read and written as flat mappings from a path, such as `("state", "lm_head.weight", "exp_avg")`, to a value.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict

from accelerate_kt.experts.shards import fill_from_main, gather_on_main
from accelerate_kt.ranks import Ranks

KeyPath = tuple[Any, ...]


class Spec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Target(NamedTuple):
    """Where to load one entry. `tensor` is None for a value that is not a tensor."""

    tensor: Tensor | None
    owner: int | None = None


def flatten(nested: dict[str, Any]) -> dict[KeyPath, Any]:
    flat, paths = flatten_state_dict(nested)
    return {paths[key]: value for key, value in flat.items()}


def unflatten(flat: Mapping[KeyPath, Any]) -> dict[str, Any]:
    paths = {str(index): path for index, path in enumerate(flat)}
    return unflatten_state_dict({key: flat[path] for key, path in paths.items()}, paths)


class FullFile:
    def __init__(self, path: Path, ranks: Ranks) -> None:
        self.path, self._ranks = path, ranks
        self._values: dict[KeyPath, Any] = {}

    def write(self, held: dict[str, Any]) -> None:
        gathered = gather_on_main(flatten(held), self._ranks)
        with self._ranks.failing_together():
            if self._ranks.rank == 0:
                os.makedirs(self.path.parent, exist_ok=True)
                torch.save(unflatten(gathered), self.path)

    def open(self) -> dict[KeyPath, Spec | None]:
        with self._ranks.failing_together():
            if self._ranks.rank == 0:
                self._values = flatten(torch.load(self.path, map_location="cpu", weights_only=True, mmap=True))
        specs = {path: Spec(v.shape, v.dtype) if isinstance(v, Tensor) else None for path, v in self._values.items()}
        return self._ranks.share(specs)[0]

    def read(self, targets: Mapping[KeyPath, Target]) -> dict[KeyPath, Any]:
        """Every rank passes the same paths in the same order."""
        values = self._ranks.share({path: v for path, v in self._values.items() if not isinstance(v, Tensor)})[0]
        for path, (tensor, owner) in targets.items():
            if tensor is not None:
                fill_from_main(tensor, self._values.get(path), owner, self._ranks)
                values[path] = tensor
        return {path: values[path] for path, target in targets.items() if target.owner in (None, self._ranks.rank)}


class ShardedFolder:
    def __init__(self, path: Path, root: str, ranks: Ranks) -> None:
        self.path, self._root, self._ranks = path, root, ranks
        self._keys: dict[KeyPath, str] = {}

    def write(self, held: dict[str, Any]) -> None:
        dcp.save({self._root: held}, storage_writer=dcp.FileSystemWriter(self.path), process_group=self._ranks.group)

    def open(self) -> dict[KeyPath, Spec | None]:
        with self._ranks.failing_together():
            metadata = dcp.FileSystemReader(self.path).read_metadata()
        self._keys = {path[1:]: key for key, path in metadata.planner_data.items()}
        entries = {path: metadata.state_dict_metadata[key] for path, key in self._keys.items()}
        return {
            path: Spec(entry.size, entry.properties.dtype) if isinstance(entry, dcp.TensorStorageMetadata) else None
            for path, entry in entries.items()
        }

    def read(self, targets: Mapping[KeyPath, Target]) -> dict[KeyPath, Any]:
        own = [path for path, target in targets.items() if target.owner in (None, self._ranks.rank)]
        values = {self._keys[path]: targets[path].tensor for path in own}
        dcp.load(
            values,
            storage_reader=dcp.FileSystemReader(self.path),
            planner=dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            process_group=self._ranks.group,
        )
        return {path: values[self._keys[path]] for path in own}
