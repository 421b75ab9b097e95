"""Verifying a checkpoint, and loading from whichever layout it has, whatever number of ranks wrote it."""

import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import fsdp2_canonicalize_names, load
from torch import Tensor, nn
from torch.optim import Optimizer

from accelerate_kt.checkpoint import atomic, commit, manifest, plan, state_dict
from accelerate_kt.checkpoint.dataloader import LoaderState, prepared_loaders
from accelerate_kt.checkpoint.optimizer import map_optimizer_file, optimizer_loader, whole_file_loader
from accelerate_kt.checkpoint.storage import FullFile, ShardedFolder, Storage, map_weights_file
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.units import is_sharded
from accelerate_kt.moe import summary
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.patching.checks import marker
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.weight_files import (
    SAFE,
    TRAINED,
    TRAINER_OPTIMIZER,
    FsdpFiles,
    data_order_file,
    fsdp_files,
    read_index,
)


class Checkpoint:
    """A checkpoint folder whose files have been verified. All ranks must create it, and load from it, together."""

    def __init__(self, accelerator: Accelerator, folder: Path) -> None:
        self.folder, self._accelerator, self._ranks = folder, accelerator, commit.job_ranks()
        self.manifest = _verified_manifest(folder, self._ranks)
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
    def has_upstream_layout(self) -> bool:
        """Whether upstream's `load_state` would find all weights."""
        lacks_weights = any(model["left_out"] for model in self.manifest["models"]) if self.manifest else False
        return not (lacks_weights or self._listed & {files.single for files in TRAINED.values()})

    def announce_other_ranks(self) -> None:
        """Tell the user what changes if the checkpoint was saved with another number of ranks."""
        if self.manifest and not self.has_same_ranks:
            announce(
                f"The number of ranks is {self._ranks.size}, and {self.folder} was saved with "
                f"{self.manifest['ranks']}. Weights and optimizer state carry over. Keep the global batch size the "
                "same, or steps will no longer mean the same place in the data. Random numbers will differ."
            )

    def require(self, *names: str) -> str:
        """Like `find`, but raise if the checkpoint has none of these files."""
        if (name := self.find(*names)) is None:
            raise FileNotFoundError(
                f"{self.folder} has none of {', '.join(names)}, so nothing was loaded. Prepare the same objects as "
                "when it was saved, or load another checkpoint."
            )
        return name

    def find(self, *names: str) -> str | None:
        """Return the first of these files that exists, preferring those that the manifest lists."""
        present = [name for name in names if name in self._names]
        return min(present, key=lambda name: name not in self._listed, default=None)

    def _weight_files(self, index: int = 0) -> list[str]:
        plain = [files.of_model(index) for files in (*TRAINED.values(), *TRAINED)]
        return self._by_preference(fsdp_files("model", index)) + plain + ([] if index else [SAFE.index_file])

    @property
    def has_optimizer(self) -> bool:
        return self.find(*self._optimizer_files()) is not None

    def _optimizer_files(self, index: int = 0) -> list[str]:
        return self._by_preference(fsdp_files("optimizer", index)) + ([] if index else [TRAINER_OPTIMIZER])

    def _by_preference(self, files: FsdpFiles) -> list[str]:
        plugin = getattr(self._accelerator.state, "fsdp_plugin", None)
        prefers_shards = "SHARDED" in str(getattr(plugin, "state_dict_type", ""))
        return [files.sharded, files.full] if prefers_shards else [files.full, files.sharded]

    def plan_for(self, model: nn.Module, index: int = 0) -> plan.CheckpointPlan:
        """Return the plan by which the model with this index was saved. Raises if `model` has another base."""
        if self.manifest is None or index >= len(self.manifest["models"]):
            return plan.CheckpointPlan(model, {})
        entry = self.manifest["models"][index]
        saved = plan.from_manifest(model, entry, self.folder, self._ranks)
        _restore_expert_settings(model, entry, self.folder)
        return saved

    def loader_states(self, **options: Any) -> list[LoaderState]:
        """Read this rank's data loader states, or rank 0's if the ranks differ. `options` go to `torch.load`."""
        path, states = self.folder / data_order_file(self._ranks.rank if self.has_same_ranks else 0), []
        with self._ranks.failing_together():
            if prepared_loaders(self._accelerator) and path.exists():
                states = load(path, **options)
        return states

    def model_loader(
        self, model: nn.Module, left_out: Collection[Tensor], index: int = 0, strict: bool = True
    ) -> Callable[[], object]:
        """Check the saved weights against the model, and return the function that loads them."""
        storage = self._storage(self.require(*self._weight_files(index)), "model", model)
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

    def optimizer_loader(
        self, model: nn.Module, optimizer: Optimizer, index: int = 0, **options: Any
    ) -> Callable[[], None]:
        """Check the saved optimizer state, and return the function that loads it. `options` go to `torch.load`."""
        name = self.require(*self._optimizer_files(index))
        storage = self._storage(name, "optimizer", model, **options)
        if is_sharded(model) or isinstance(storage, ShardedFolder):
            return optimizer_loader(storage, model, optimizer)
        return whole_file_loader(storage, optimizer, **options)

    def _storage(self, name: str, kind: str, model: nn.Module, **options: Any) -> Storage:
        path, ranks = self.folder / name, state_dict.ranks_of(model)
        if not path.suffix:
            return ShardedFolder(path, kind, ranks, options.get("weights_only", True))
        map_file = _map_weights if kind == "model" else functools.partial(map_optimizer_file, **options)
        return FullFile(path, ranks, map_file)


def _verified_manifest(folder: Path, ranks: Ranks) -> manifest.Manifest | None:
    """Finish an interrupted commit, check that every file is as it was saved, and return rank 0's manifest."""
    for is_turn in (ranks.rank == 0, os.environ.get("LOCAL_RANK") == "0"):
        with ranks.failing_together():
            if is_turn:
                atomic.finish_publishing(folder)
    with ranks.failing_together():
        own = manifest.read(folder)
        _require_finished(folder, has_manifest=own is not None)
    ids, writers = zip(*ranks.all_gather((own["id"], own["writer"]) if own else (None, None)), strict=True)
    if others := [rank for rank, identity in enumerate(ids) if identity != ids[0]]:
        raise ValueError(
            f"Rank {others[0]} finds another checkpoint in {folder} than rank 0. Give all ranks the same one."
        )
    if own is None:
        announce(f"{folder} has no {manifest.NAME}, so its files and its base model are not checked.")
    neighbors = [rank for rank, writer in enumerate(writers) if writer == writers[ranks.rank]]
    with ranks.failing_together():
        if own is not None:
            manifest.check_files(folder, own, slice(neighbors.index(ranks.rank), None, len(neighbors)))
    return ranks.broadcast(own)


def _require_finished(folder: Path, has_manifest: bool) -> None:
    if not folder.is_dir():
        raise ValueError(f"There is no checkpoint at {folder}: the folder does not exist.")
    is_draft = any(part.name.endswith(atomic.UNFINISHED) for part in (folder, folder.parent))
    if is_draft or (not has_manifest and atomic.draft_of(folder).exists() and not commit.is_finished(folder)):
        raise ValueError(f"The checkpoint in {folder} was never finished. Load an earlier one.")
    ours = [*(files.single for files in TRAINED.values()), data_order_file(0)]
    if not has_manifest and any((folder / name).exists() for name in ours):
        raise FileNotFoundError(f"{folder / manifest.NAME} is missing. Restore it, or load another checkpoint.")


def _restore_expert_settings(model: nn.Module, entry: manifest.ModelEntry, folder: Path) -> None:
    """Compute each expert where the saving job did, and announce a change of the experts' format."""
    for layer in hosted_layers(model):
        if layer.streamer and layer.streamer.is_measured and (threshold := entry.get("stream_threshold")):
            layer.streamer.threshold = threshold
    for layer, saved in zip(hosted_layers(model), entry.get("gpu_experts", ()), strict=False):
        if len(own := [e for e in layer.frozen_experts() if e in saved]) == len(layer.gpu_experts) > 0:
            layer.keep_on_gpu(own)
            layer.awaits_routing = False
    before, now = entry.get("expert_format"), summary.describe(model).weight_format
    if entry["left_out"] and before and before != now:
        announce(f"{folder} trained on experts stored as {before}, and these are {now}, so the loss may jump.")


def _map_weights(path: Path) -> dict[str, Any]:
    names = sorted(set(read_index(path).values())) if path.suffix == ".json" else [path.name]
    files = [map_weights_file(path.parent / name) for name in names]
    return fsdp2_canonicalize_names({name: value for file in files for name, value in file.items()})
