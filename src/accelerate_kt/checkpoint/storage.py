"""The files of upstream's two FSDP checkpoint layouts, for tensors on any mesh or on a single rank.

A full checkpoint is one file that rank 0 handles, a tensor at a time. A sharded one is a `torch.distributed.checkpoint`
folder. Both are read as flat mappings from a path, such as `("state", "lm_head.weight", "exp_avg")`, to a value.
Reading runs no code from the files, and does not leave their folder.
"""

import dataclasses
import functools
import io
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.futures import Future
from torch.utils._pytree import tree_leaves, tree_map_only

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.moe.parallel.sharding import each_on_main, fill_from_main
from accelerate_kt.moe.weights.storage import dequantized
from accelerate_kt.patches.instances import FILE_SYSTEM_READER, PLANNER_LOAD_BYTES
from accelerate_kt.utils.paths import StrPath, require_inside

KeyPath = tuple[Any, ...]  # of strings, and of integers where it leads through a list
_MAPPED_BYTES = 2**27  # how much of a full file is read before it is mapped anew


def flatten(nested: dict[str, Any]) -> dict[KeyPath, Any]:
    """Turn nested dictionaries and lists into a mapping from each value's path."""
    flat, paths = flatten_state_dict(nested)
    return {paths[key]: value for key, value in flat.items()}


def unflatten(flat: Mapping[KeyPath, Any]) -> dict[str, Any]:
    """Undo `flatten`."""
    paths = {str(index): path for index, path in enumerate(flat)}
    return unflatten_state_dict({key: flat[path] for key, path in paths.items()}, paths)


def map_torch_file(path: Path, **options: Any) -> dict[str, Any]:
    """Memory-map a file of `torch.save`, so that only the tensors that are used get read."""
    defaults: dict[str, Any] = {"map_location": "cpu", "weights_only": True, "mmap": True}
    return torch.load(path, **defaults | options)


def map_weights_file(path: Path) -> dict[str, Any]:
    """Memory-map a safetensors file, or one of `torch.save`."""
    return load_file(path) if path.suffix == ".safetensors" else map_torch_file(path)


class Spec(NamedTuple):
    """The whole shape and the dtype of a stored tensor."""

    shape: torch.Size
    dtype: torch.dtype


class Target(NamedTuple):
    """Where to load one entry. `tensor` is None for a value that is not a tensor."""

    tensor: Tensor | None
    owner: int | None = None  # the only rank that holds it


class FullFile:
    """The `FULL_STATE_DICT` layout: one file, which only rank 0 touches. Every method is collective."""

    def __init__(self, path: Path, ranks: Ranks, map_file: Callable[[Path], dict[str, Any]] = map_torch_file) -> None:
        self.path, self._ranks, self._map_file = path, ranks, map_file
        self._values: dict[KeyPath, Any] = {}

    def write(self, held: dict[str, Any]) -> None:
        """Write the nested values that the ranks hold between them."""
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
        """Return the spec of each stored value, or None for one that is not a tensor. Call it before `read`."""
        with self._ranks.failing_together():
            if self._ranks.rank == 0:
                self._values = flatten(self._map_file(self.path))
        specs = {path: Spec(v.shape, v.dtype) if isinstance(v, Tensor) else None for path, v in self._values.items()}
        return self._ranks.all_gather(specs)[0]

    def read(self, targets: Mapping[KeyPath, Target]) -> dict[KeyPath, Any]:
        """Fill the targets, and return the values that this rank holds. All ranks pass the same paths, in order."""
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
    """The `SHARDED_STATE_DICT` layout: a folder in which each rank has its parts. Its methods are `FullFile`'s."""

    def __init__(self, path: Path, root: str, ranks: Ranks, weights_only: bool = True) -> None:
        self.path, self._root, self._ranks = path, root, ranks
        self._reader = SafeReader(path, weights_only)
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
                planner=FlatPlanner(),
                process_group=self._ranks.group,
                no_dist=not torch.distributed.is_initialized(),
            )
        return {path: values[self._keys[path]] for path in own}

    @contextmanager
    def _ordinary_errors(self) -> Iterator[None]:
        """Turn torch's `CheckpointException`, which `except Exception` misses, into a `RuntimeError`."""
        try:
            yield
        except dcp.CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise RuntimeError(f"Rank {rank} failed on {self.path} with {type(cause).__name__}: {cause}") from error


Storage = FullFile | ShardedFolder


def outline_of(values: Any, device: str = "meta") -> Any:
    """Copy nested values, with an empty tensor of the whole shape in place of each tensor. Tied ones stay tied."""
    made: dict[int, Tensor] = {}

    def empty(tensor: Tensor) -> Tensor:
        return made.setdefault(id(tensor), torch.empty(tensor.shape, dtype=tensor.dtype, device=device))

    return tree_map_only(Tensor, empty, values)


def streaming_save(path: Path, outline: dict[str, Any], values: Iterable[tuple[KeyPath, object]]) -> None:
    """Write what `torch.save` would, while holding one value at a time.

    The file is laid out from the `outline` first. Each of the `values` comes with its path in that outline.
    """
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
            layout = torch.load(unfilled, weights_only=False)  # just written here
        with unfilled.open("r+b") as file:
            for keys, value in values:
                reserved = functools.reduce(operator.getitem, keys, layout)
                for fake, tensor in zip(tree_leaves(reserved), tree_leaves(value), strict=True):
                    if isinstance(tensor, Tensor) and tensor.numel():
                        file.seek(fake.untyped_storage()._checkpoint_offset)
                        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        unfilled.replace(path)
    finally:
        unfilled.unlink(missing_ok=True)


class UnsafePickleError(ValueError):
    """A stored value could run code if it were read."""


def load_plain_values(file: Path | io.BytesIO, name: str, remedy: str = "", **options: Any) -> object:
    """Like `torch.load` with `weights_only`, but allow NumPy's numbers too. `name` and `remedy` are for the error."""
    numpy = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0], np.ndarray, np.dtype]
    plain = {*numpy, *(type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"), frozenset, range, io.BytesIO}
    try:
        with torch.serialization.safe_globals(list(plain - set(torch.serialization.get_safe_globals()))):  # type: ignore[arg-type]
            return torch.load(file, weights_only=options.pop("weights_only", True), **options)
    except pickle.UnpicklingError as error:
        raise UnsafePickleError(
            f"{name} holds more than tensors and plain values, and reading it could run code. Allow your own classes "
            f"with `torch.serialization.add_safe_globals`.{remedy}"
        ) from error


_METADATA_CLASSES = (
    *(dcp.Metadata, dcp.TensorStorageMetadata, dcp.BytesStorageMetadata, dcp.ChunkStorageMetadata),
    *(metadata.MetadataIndex, metadata.StorageMeta, metadata.TensorProperties, metadata._MEM_FORMAT_ENCODING),
    filesystem._StorageInfo,
)
_METADATA_GLOBALS: dict[tuple[str, str], object] = {
    **{(cls.__module__, cls.__name__): cls for cls in _METADATA_CLASSES},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    ("torch", "Size"): torch.Size,
    ("torch.serialization", "_get_layout"): lambda name: {str(torch.strided): torch.strided}[name],
    # Older releases of torch stored these two under the names of FSDP1's `ShardedTensor`.
    ("torch.distributed._shard.sharded_tensor.metadata", "TensorProperties"): metadata.TensorProperties,
    ("torch.distributed._shard.sharded_tensor.metadata", "MEM_FORMAT_ENCODING"): metadata._MEM_FORMAT_ENCODING,
    # Where it was saved, which is never used.
    **{
        (module, name): PurePosixPath
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    },
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module, name) not in _METADATA_GLOBALS:
            raise pickle.UnpicklingError(f"it asks for `{module}.{name}`, which could run code")
        return _METADATA_GLOBALS[module, name]


class SafeReader(dcp.FileSystemReader):
    """A reader of sharded checkpoints that runs no code from the folder, and opens no file outside it.

    torch's own reader unpickles `.metadata` freely, and its planners every value that is not a tensor.
    """

    def __init__(self, folder: StrPath, weights_only: bool = True) -> None:
        super().__init__(folder)
        self._weights_only = weights_only

    @functools.cached_property
    def metadata(self) -> dcp.Metadata:
        """The folder's metadata, which is read once however many loads it serves."""
        return _read_metadata(Path(self.path, ".metadata"))

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        rank = kwargs.get("rank")  # torch falls back on one file for each rank
        found = self.metadata if rank is None else _read_metadata(Path(self.path, f"__{rank}.metadata"))
        return dataclasses.replace(found, storage_meta=metadata.StorageMeta(load_id=self.load_id))

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        load_bytes = planner.load_bytes

        def load_checked(item: dcp.ReadItem, stored: io.BytesIO) -> None:
            value = load_plain_values(stored, f"`{item.dest_index.fqn}` in {self.path}")
            torch.save(value, checked := io.BytesIO())  # so the planner unpickles only bytes that were made here
            checked.seek(0)
            load_bytes(item, checked)

        with PLANNER_LOAD_BYTES.during(planner, load_checked) if self._weights_only else nullcontext():
            return super().read_data(plan, planner)


def _read_metadata(path: Path) -> dcp.Metadata:
    with path.open("rb") as file:
        try:
            found = _MetadataUnpickler(file).load()
            names = {location.relative_path for location in found.storage_data.values()}
        except Exception as error:
            raise ValueError(
                f"{path} is not a sharded checkpoint's metadata ({error}). Restore it from a good copy."
            ) from error
    require_inside(names, path)
    return found


class FlatPlanner(dcp.DefaultLoadPlanner):
    """A planner that loads into a flat mapping, whose keys are the metadata's."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)


@contextmanager
def reading_safely(ranks: Ranks | None, weights_only: bool = True) -> Iterator[None]:
    """Make upstream read sharded checkpoints with `SafeReader`. `ranks` read together, or None for this one alone."""

    def open_reader(folder: StrPath) -> SafeReader:
        reader = SafeReader(folder, weights_only)
        with ranks.failing_together() if ranks else nullcontext():
            if Path(folder, ".metadata").exists():
                reader.read_metadata()  # now, since torch would take a refusal for a missing file
        return reader

    try:
        with FILE_SYSTEM_READER.during(dcp, open_reader):
            yield
    except dcp.CheckpointException as error:  # which `except Exception` misses
        for cause, _ in error.failures.values():
            if isinstance(cause, UnsafePickleError):
                raise cause from None
        raise
