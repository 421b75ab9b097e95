"""Upstream's two FSDP checkpoint layouts, written and read for tensors on any mesh or on a single rank.

A full checkpoint is one file that rank 0 handles, a tensor at a time. A sharded one is a
`torch.distributed.checkpoint` folder. Both are read and written as flat mappings from a path, such as
`("state", "lm_head.weight", "exp_avg")`, to a value.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.utils._pytree import tree_map_only

from accelerate_kt.experts.contents import decoded
from accelerate_kt.experts.shards import each_on_main, fill_from_main
from accelerate_kt.fsdp2 import safe_dcp
from accelerate_kt.fsdp2.piecewise import outline_of, write_piecewise
from accelerate_kt.ranks import Ranks

KeyPath = tuple[Any, ...]
_MAPPED_BYTES = 2**27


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


def map_torch_file(path: Path, **options: Any) -> dict[str, Any]:
    defaults: dict[str, Any] = {"map_location": "cpu", "weights_only": True, "mmap": True}
    return torch.load(path, **defaults | options)


def map_weights_file(path: Path) -> dict[str, Any]:
    return load_file(path) if path.suffix == ".safetensors" else map_torch_file(path)


class FullFile:
    def __init__(self, path: Path, ranks: Ranks, map_file: Callable[[Path], dict[str, Any]] = map_torch_file) -> None:
        self.path, self._ranks, self._map_file = path, ranks, map_file
        self._values: dict[KeyPath, Any] = {}

    def write(self, held: dict[str, Any]) -> None:
        flat = flatten(held)
        outline: dict[KeyPath, Any] = {}
        for share in self._ranks.share(outline_of(flat)):
            outline |= {path: value for path, value in share.items() if path not in outline}
        values = each_on_main(flat, self._ranks)
        with self._ranks.failing_together():
            try:
                if self._ranks.rank == 0:
                    write_piecewise(self.path, unflatten(outline), ((paths[0], whole) for paths, whole in values))
            finally:
                for _ in values:  # the other ranks send their parts even if rank 0 cannot write them
                    pass

    def open(self) -> dict[KeyPath, Spec | None]:
        with self._ranks.failing_together():
            if self._ranks.rank == 0:
                self._values = flatten(self._map_file(self.path))
        specs = {path: Spec(v.shape, v.dtype) if isinstance(v, Tensor) else None for path, v in self._values.items()}
        return self._ranks.share(specs)[0]

    def read(self, targets: Mapping[KeyPath, Target]) -> dict[KeyPath, Any]:
        """Every rank passes the same paths in the same order."""
        values = self._ranks.share({path: v for path, v in self._values.items() if not isinstance(v, Tensor)})[0]
        touched = 0
        for path, (tensor, owner) in targets.items():
            if tensor is not None:
                fill_from_main(tensor, self._values.get(path), owner, self._ranks)
                values[path] = tensor
                touched += getattr(self._values.get(path), "nbytes", 0)
            if touched > _MAPPED_BYTES:  # what has been read stays resident until the file is unmapped
                self._values, touched = flatten(self._map_file(self.path)), 0
        return {path: values[path] for path, target in targets.items() if target.owner in (None, self._ranks.rank)}


class ShardedFolder:
    def __init__(self, path: Path, root: str, ranks: Ranks, weights_only: bool = True) -> None:
        self.path, self._root, self._ranks, self._weights_only = path, root, ranks, weights_only
        self._keys: dict[KeyPath, str] = {}

    def write(self, held: dict[str, Any]) -> None:
        with self._ordinary_errors():
            writer = dcp.FileSystemWriter(self.path)
            dcp.save(
                {self._root: tree_map_only(Tensor, decoded, held)},
                storage_writer=writer,
                process_group=self._ranks.group,
            )

    def open(self) -> dict[KeyPath, Spec | None]:
        with self._ranks.failing_together():
            self._reader = safe_dcp.Reader(self.path)
        metadata = self._reader.metadata
        self._keys = {path[1:]: key for key, path in metadata.planner_data.items()}
        entries = {path: metadata.state_dict_metadata[key] for path, key in self._keys.items()}
        return {
            path: Spec(entry.size, entry.properties.dtype) if isinstance(entry, dcp.TensorStorageMetadata) else None
            for path, entry in entries.items()
        }

    def read(self, targets: Mapping[KeyPath, Target]) -> dict[KeyPath, Any]:
        own = [path for path, target in targets.items() if target.owner in (None, self._ranks.rank)]
        values = {self._keys[path]: targets[path].tensor for path in own}
        with self._ordinary_errors():
            dcp.load(
                values,
                storage_reader=self._reader,
                planner=safe_dcp.Planner(self._weights_only),
                process_group=self._ranks.group,
                no_dist=not torch.distributed.is_initialized(),
            )
        return {path: values[self._keys[path]] for path in own}

    @contextmanager
    def _ordinary_errors(self) -> Iterator[None]:
        """torch raises on every rank, but something that `except Exception` misses."""
        try:
            yield
        except dcp.CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise RuntimeError(f"Rank {rank} failed on {self.path} with {type(cause).__name__}: {cause}") from error
