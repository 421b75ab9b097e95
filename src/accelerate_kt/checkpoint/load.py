"""Loading weights and optimizer state from whichever layout a checkpoint has, whatever number of ranks wrote it."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from accelerate.utils import fsdp2_canonicalize_names
from torch import Tensor, nn

from accelerate_kt.checkpoint import base_model, manifest, state_dict
from accelerate_kt.checkpoint.commit import job_ranks, verified
from accelerate_kt.checkpoint.storage import FullFile, ShardedFolder, map_torch_file, map_weights_file
from accelerate_kt.fsdp2.units import is_sharded
from accelerate_kt.patching.checks import marker
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.weight_files import SAFE, TRAINED, TRAINER_OPTIMIZER, FsdpFiles, fsdp_files, read_index


class Checkpoint:
    """A folder whose files have been checked. Everything here is collective."""

    def __init__(self, folder: Path, prefers_shards: bool) -> None:
        self.folder, self._prefers_shards, self._ranks = folder, prefers_shards, job_ranks()
        self.manifest = verified(folder)
        # A folder that was saved over can hold files of an earlier checkpoint, in another layout.
        self._names = self._ranks.broadcast([path.name for path in folder.iterdir()])
        self._listed = {name.partition("/")[0] for name in self.manifest["files"]} if self.manifest else set()

    @property
    def saved_ranks(self) -> int | None:
        return None if self.manifest is None else self.manifest["ranks"]

    @property
    def has_same_ranks(self) -> bool:
        return self.saved_ranks in (None, self._ranks.size)

    @property
    def is_upstreams_layout(self) -> bool:
        """Whether upstream would find all weights."""
        lacks_weights = any(model["left_out"] for model in self.manifest["models"]) if self.manifest else False
        return not (lacks_weights or self._listed & {files.single for files in TRAINED.values()})

    def announce_other_ranks(self) -> None:
        if self.manifest and not self.has_same_ranks:
            announce(
                f"The number of ranks is {self._ranks.size}, and {self.folder} was saved with "
                f"{self.manifest['ranks']}. Weights and optimizer state carry over. Keep the global batch size the "
                "same, or steps will no longer mean the same place in the data. Random numbers will differ."
            )

    def require(self, *names: str) -> str:
        """The one of these files that the checkpoint has."""
        if (name := self.find(*names)) is None:
            raise FileNotFoundError(
                f"{self.folder} has none of {', '.join(names)}, so nothing was loaded. Prepare the same objects as "
                "when it was saved, or load another checkpoint."
            )
        return name

    def find(self, *names: str) -> str | None:
        present = [name for name in names if name in self._names]
        return min(present, key=lambda name: name not in self._listed, default=None)

    def weight_files(self, index: int = 0) -> list[str]:
        plain = [files.of_model(index) for files in (*TRAINED.values(), *TRAINED)]
        return self._by_preference(fsdp_files("model", index)) + plain + ([] if index else [SAFE.index_file])

    def optimizer_files(self, index: int = 0) -> list[str]:
        return self._by_preference(fsdp_files("optimizer", index)) + ([] if index else [TRAINER_OPTIMIZER])

    def _by_preference(self, files: FsdpFiles) -> list[str]:
        return [files.sharded, files.full] if self._prefers_shards else [files.full, files.sharded]

    def left_out_of(self, model: nn.Module, index: int = 0) -> list[Tensor]:
        """Refuses another base model."""
        if self.manifest is None or index >= len(self.manifest["models"]):
            return []
        described = self.manifest["models"][index]
        left_out = base_model.require_same_base(model, described, self.folder, self._ranks)
        base_model.compute_as_before(model, described, self.folder)
        return left_out

    def model_loader(
        self, model: nn.Module, left_out: Collection[Tensor], index: int = 0, strict: bool = True
    ) -> Callable[[], Any]:
        storage = self._storage(self.require(*self.weight_files(index)), "model", model)
        specs = storage.open()
        saved, entries = {path[0] for path in specs}, state_dict.entries_of(model, left_out)
        if strict and (surplus := saved - state_dict.entries_of(model).keys()):
            raise ValueError(
                f"{storage.path} has `{min(surplus)}`, and this model does not. Load it into the model that it was "
                "saved from."
            )
        optional = marker(model, "_keys_to_ignore_on_save", None) or () if strict else entries
        hint = f" If the folder had a {manifest.NAME}, restore it." if self.manifest is None else ""
        return state_dict.model_loader(storage, specs, model, entries, optional, hint)

    def optimizer_loader(self, model: nn.Module, optimizer: Any, index: int = 0, **options: Any) -> Callable[[], None]:
        """`options` go to `torch.load`."""
        name = self.require(*self.optimizer_files(index))
        storage = self._storage(name, "optimizer", model, **options)
        if is_sharded(model) or isinstance(storage, ShardedFolder):
            return state_dict.optimizer_loader(storage, model, optimizer)
        # One process takes the file as it is, so its optimizer may span models and keep any kind of state.
        state_dict.saved_groups(storage, storage.open(), optimizer)
        return lambda: optimizer.load_state_dict(
            {"state": {}} | map_torch_file(storage.path, **options | {"mmap": False})  # ranks leave out an empty one
        )

    def _storage(self, name: str, kind: str, model: nn.Module, **options: Any) -> state_dict.Storage:
        path, ranks = self.folder / name, state_dict.ranks_of(model)
        if not path.suffix:
            return ShardedFolder(path, kind, ranks, options.get("weights_only", True))
        return FullFile(path, ranks, _map_weights if kind == "model" else functools.partial(map_torch_file, **options))


def _map_weights(path: Path) -> dict[str, Any]:
    names = sorted(set(read_index(path).values())) if path.suffix == ".json" else [path.name]
    files = [map_weights_file(path.parent / name) for name in names]
    return fsdp2_canonicalize_names({name: value for file in files for name, value in file.items()})
