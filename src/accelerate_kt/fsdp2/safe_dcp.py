"""Reading a `torch.distributed.checkpoint` folder without running code from it, or leaving it.

torch unpickles its `.metadata`, and every value that is not a tensor, without any limit.
"""

import dataclasses
import io
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata

from accelerate_kt.paths import require_inside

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


class Reader(dcp.FileSystemReader):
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
            dcp.load(values, storage_reader=self, planner=Planner(), no_dist=True)
        except dcp.CheckpointException as error:
            raise ValueError(f"{self.path} cannot be loaded: {error.failures[0][0]}") from error


class Planner(dcp.DefaultLoadPlanner):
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
