"""Writing what `torch.save` would, without having all the tensors at once.

Reading a `torch.distributed.checkpoint` folder without running code from it, or leaving it.

torch unpickles its `.metadata`, and every value that is not a tensor, without any limit.

Upstream's two FSDP checkpoint layouts, written and read for tensors on any mesh or on a single rank.

A full checkpoint is one file that rank 0 handles, a tensor at a time. A sharded one is a
`torch.distributed.checkpoint` folder. Both are read and written as flat mappings from a path, such as
`("state", "lm_head.weight", "exp_avg")`, to a value.
"""

import dataclasses
import functools
import io
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.utils._pytree import tree_leaves, tree_map_only

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.moe.parallel.sharding import each_on_main, fill_from_main
from accelerate_kt.moe.weights.storage import dequantized
from accelerate_kt.utils.paths import require_inside


def outline_of(values: Any, device: str = "meta") -> Any:
    """The same, with empty tensors of the whole shapes. Tied tensors stay tied."""
    made: dict[int, Tensor] = {}

    def empty(tensor: Tensor) -> Tensor:
        return made.setdefault(id(tensor), torch.empty(tensor.shape, dtype=tensor.dtype, device=device))

    return tree_map_only(Tensor, empty, values)


def streaming_save(path: Path, outline: dict[str, Any], values: Iterable[tuple[tuple[Any, ...], Any]]) -> None:
    """Each value comes with the keys that lead to it in the outline."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Until it is filled the file would load as zeros, so it has another name.
    unfilled = path.with_name(f".{path.name}.unfilled")
    unfilled.unlink(missing_ok=True)  # a link would be written through
    with FakeTensorMode():
        outline = outline_of(outline, "cpu")
    try:
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(outline, unfilled)
        with FakeTensorMode():
            places = torch.load(unfilled, weights_only=False)  # just written here
        with unfilled.open("r+b") as file:
            for keys, value in values:
                place = functools.reduce(operator.getitem, keys, places)
                for room, tensor in zip(tree_leaves(place), tree_leaves(value), strict=True):
                    if isinstance(tensor, Tensor) and tensor.numel():
                        file.seek(room.untyped_storage()._checkpoint_offset)
                        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        unfilled.replace(path)
    finally:
        unfilled.unlink(missing_ok=True)


_RECORDS = (
    *(dcp.Metadata, dcp.TensorStorageMetadata, dcp.BytesStorageMetadata, dcp.ChunkStorageMetadata),
    *(metadata.MetadataIndex, metadata.StorageMeta, metadata.TensorProperties, metadata._MEM_FORMAT_ENCODING),
    filesystem._StorageInfo,
)
_ALLOWED: dict[tuple[str, str], Any] = {
    **{(record.__module__, record.__name__): record for record in _RECORDS},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    ("torch", "Size"): torch.Size,
    ("torch.serialization", "_get_layout"): lambda name: {str(torch.strided): torch.strided}[name],
    # Where it was saved, which is never used.
    **{
        (module, name): PurePosixPath
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    },
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for `{module}.{name}`, which could run code")
        return _ALLOWED[module, name]


class SafeReader(dcp.FileSystemReader):
    """Reads the metadata once, however many loads it serves."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        path = folder / ".metadata"
        with path.open("rb") as file:
            try:
                self.metadata: dcp.Metadata = _MetadataUnpickler(file).load()
                names = {place.relative_path for place in self.metadata.storage_data.values()}
            except Exception as error:
                raise ValueError(
                    f"{path} is not a sharded checkpoint's metadata ({error}). Restore it from a good copy."
                ) from error
        require_inside(names, path)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dataclasses.replace(self.metadata, storage_meta=metadata.StorageMeta(load_id=self.load_id))

    def require_plain_values(self) -> None:
        """Check what is not a tensor, before torch's own planner is given the folder."""
        entries = self.metadata.state_dict_metadata
        values = dict.fromkeys(key for key, entry in entries.items() if isinstance(entry, dcp.BytesStorageMetadata))
        try:
            dcp.load(values, storage_reader=self, planner=SafePlanner(), no_dist=True)
        except dcp.CheckpointException as error:
            raise ValueError(f"{self.path} cannot be loaded: {error.failures[0][0]}") from error


class SafePlanner(dcp.DefaultLoadPlanner):
    """Loads into a flat mapping, whose keys are the metadata's."""

    def __init__(self, weights_only: bool = True) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights_only = weights_only

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        try:
            self.state_dict[key] = torch.load(value, weights_only=self._weights_only)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"`{key}` holds more than tensors and plain values, and reading it could run code. Allow your own "
                "classes with `torch.serialization.add_safe_globals`."
            ) from error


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
        for share in self._ranks.all_gather(outline_of(flat)):
            outline |= {path: value for path, value in share.items() if path not in outline}
        values = each_on_main(flat, self._ranks)
        with self._ranks.failing_together():
            try:
                if self._ranks.rank == 0:
                    streaming_save(self.path, unflatten(outline), ((paths[0], whole) for paths, whole in values))
            finally:
                for _ in values:  # the other ranks send their parts even if rank 0 cannot write them
                    pass

    def open(self) -> dict[KeyPath, Spec | None]:
        with self._ranks.failing_together():
            if self._ranks.rank == 0:
                self._values = flatten(self._map_file(self.path))
        specs = {path: Spec(v.shape, v.dtype) if isinstance(v, Tensor) else None for path, v in self._values.items()}
        return self._ranks.all_gather(specs)[0]

    def read(self, targets: Mapping[KeyPath, Target]) -> dict[KeyPath, Any]:
        """Every rank passes the same paths in the same order."""
        values = self._ranks.all_gather({path: v for path, v in self._values.items() if not isinstance(v, Tensor)})[0]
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
                {self._root: tree_map_only(Tensor, dequantized, held)},
                storage_writer=writer,
                process_group=self._ranks.group,
            )

    def open(self) -> dict[KeyPath, Spec | None]:
        with self._ranks.failing_together():
            self._reader = SafeReader(self.path)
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
                planner=SafePlanner(self._weights_only),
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
