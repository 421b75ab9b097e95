"""Patches that make `Trainer`'s checkpoints all or nothing with KT on. It still writes the files, into a draft."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import save
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel, Trainer, trainer_utils

from accelerate_kt.checkpoint import base_model, commit, dataloader, manifest
from accelerate_kt.checkpoint import base_model as baseline
from accelerate_kt.checkpoint.fsdp import checkpointing_all_but
from accelerate_kt.checkpoint.load import Checkpoint
from accelerate_kt.checkpoint.pretrained import saves_adapter
from accelerate_kt.checkpoint.state import open_checkpoint, prepared_loaders, saved_places
from accelerate_kt.checkpoint.state_dict import entries_of
from accelerate_kt.moe.attach import host_slots
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights.storage import dequantized
from accelerate_kt.patches.transformers.trainer import uses_kt
from accelerate_kt.patching.checks import marker
from accelerate_kt.patching.patch import apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.prepare.steps import place_experts
from accelerate_kt.utils.module_names import parameters_by_name
from accelerate_kt.utils.overriding import overridden, shadowed
from accelerate_kt.utils.weight_files import ADAPTER_WEIGHTS, TRAINED_WEIGHTS
from accelerate_kt.watchdog.rank import reporting_failures

Original = Callable[..., Any]
_RESUMED = "_kt_resumed_checkpoint"
_LEFT_OUT = "_kt_left_out"  # while a checkpoint is saved
_EVALUATED = "_kt_evaluated"  # the evaluation sets whose workers had started when the resumed checkpoint was saved


@functools.cache
def apply_patches() -> None:
    apply_module(__name__, aliases_in="transformers.trainer", feature=Feature.TRAINER)


def _uses_engine(trainer: Any) -> bool:
    """transformers-kt stores kt-kernel's experts in its own way."""
    return uses_kt(trainer) and bool(hosted_layers(trainer.model))


@around(
    Trainer,
    "_save_checkpoint",
    why="A kill leaves half a checkpoint, which then counts as the latest. In one process it writes experts under "
    "names that it cannot load.",
    until="Never.",
)
def save_checkpoint(original: Original, self: Any, model: nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
    if not uses_kt(self):
        return original(self, model, trial, *args, **kwargs)
    run = self._get_output_dir(trial=trial)
    folder = os.path.join(run, f"checkpoint-{self.state.global_step}")
    with commit.saving(Path(folder)) as draft:
        in_draft = {"_get_output_dir": lambda trial: str(draft.path.parent), "_push_from_checkpoint": lambda _: None}
        left_out = functools.cache(functools.partial(_left_out, self, draft.path))  # once the adapter is written
        with (
            reporting_failures(commit.job_ranks()),
            shadowed(self, **in_draft, **{_LEFT_OUT: left_out}),
            overridden(self.state, best_model_checkpoint=self.state.best_model_checkpoint),
            nullcontext() if self.is_fsdp_enabled else _in_model_names(self.model),
        ):
            original(self, model, trial, *args, **kwargs)
            is_best = self.state.best_model_checkpoint == str(draft.path)
        if _uses_engine(self):
            draft.models = [base_model.describe(self.model, left_out(), commit.job_ranks())]
        _save_data_order(self, draft.path)
        best = os.path.join(run, f"checkpoint-{self.state.best_global_step}")
        if is_best or (self.state.best_global_step and os.path.isdir(best)):  # Trainer looked beside the draft
            self.state.best_model_checkpoint = best
            if self.args.should_save:
                self.state.save_to_json(str(draft.path / commit.TRAINER_STATE))
    if self.args.push_to_hub:
        self._push_from_checkpoint(folder)
    with commit.job_ranks().failing_together():
        if draft.is_writer:
            commit.clear_out(Path(run), _beyond_limit(self, Path(folder)))
    return None


def _save_data_order(trainer: Any, folder: Path) -> None:
    """As `save_state` does. Trainer prepares its training loader first, and makes the others when it needs them."""
    loaders = prepared_loaders(trainer.accelerator)
    if loaders and loaders[0] is trainer.callback_handler.train_dataloader and not trainer.args.save_only_model:
        kept = {
            key
            for key, each in marker(trainer, "_eval_dataloaders", {}).items()
            if dataloader.workers_have_started(each)
        }
        place = dataloader.state_of(loaders[0]) | {"evaluated": sorted(kept.union(vars(trainer).get(_EVALUATED, ())))}
        torch.save([place], folder / manifest.data_order(commit.job_ranks().rank))


def _restore_data_order(trainer: Any) -> None:
    checkpoint = vars(trainer).get(_RESUMED)
    if checkpoint is None or not checkpoint.has_same_ranks or trainer.args.ignore_data_skip:
        return
    places = saved_places(trainer.accelerator, checkpoint, {})
    for loader, place in zip(prepared_loaders(trainer.accelerator)[:1], places, strict=False):
        dataloader.restore(loader, place, with_position=False)
        vars(trainer)[_EVALUATED] = place.get("evaluated", [])


@around(
    Trainer,
    "_get_dataloader",
    why="After a resume, starting an evaluation's persistent workers again shifts dropout's random numbers.",
    until="Never.",
)
def get_dataloader(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    loader = original(self, *args, **kwargs)
    if any(marker(self, "_eval_dataloaders", {}).get(key) is loader for key in vars(self).get(_EVALUATED, ())):
        dataloader.restore_workers(loader, started=True)
    return loader


def _in_model_names(model: Any) -> AbstractContextManager[None]:
    """`save_pretrained` renames experts to their first release's layout, and resuming does not rename them back."""
    model = marker(model, "_orig_mod", model)
    if not isinstance(model, PreTrainedModel) or "save_pretrained" in vars(model):
        return nullcontext()
    return shadowed(model, save_pretrained=functools.partial(model.save_pretrained, save_original_format=False))


def _beyond_limit(trainer: Any, newest: Path) -> list[Path]:
    limit = trainer.args.save_total_limit or 0
    ordered = map(Path, trainer_utils.sort_checkpoints(str(newest.parent), use_mtime=True)) if limit > 0 else ()
    whole = [folder for folder in ordered if commit.number_of(folder) is not None and commit.is_finished(folder)]
    kept = {newest.name, Path(trainer.state.best_model_checkpoint or "").name}
    return [folder for folder in whole if folder.name not in kept][: max(len(whole) - limit, 0)]


@around(Trainer, "_finalize_training", why="A kill leaves half of the checkpoint that it deletes.", until="Never.")
def finalize(original: Original, self: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
    if uses_kt(self) and self.args.should_save and self.args.save_total_limit == 1:
        best, run = self.state.best_model_checkpoint, Path(self._get_output_dir(trial))
        if best and os.path.isdir(best):
            others = [folder for folder in run.glob("checkpoint-*") if folder.is_dir() and not folder.samefile(best)]
            commit.clear_out(run, others)
    return original(self, trial, *args, **kwargs)


def _left_out(trainer: Any, folder: Path) -> list[nn.Parameter]:
    """The frozen weights that a resume takes from the base model. Collective."""
    model, ranks = trainer.model, commit.job_ranks()
    if not saves_adapter(model):
        return base_model.unchanged_frozen_experts(model, ranks) if trainer.is_fsdp_enabled else []
    # PEFT also saves frozen adapters, and embeddings that were resized.
    saved = ranks.broadcast({name for file in folder.rglob(ADAPTER_WEIGHTS) for name in _keys(file)})
    frozen = [
        parameter
        for parameter, names in _names_by_parameter(model).items()
        if not parameter.requires_grad
        and not all(".original_module." in name for name in names)  # a new head's starts at random
        and not any(name in saved or set(model.peft_config).intersection(name.split(".")) for name in names)
    ]
    return baseline.unchanged(model, frozen, ranks)


def _keys(file: Path) -> list[str]:
    with safe_open(file, "pt") as weights:
        return list(weights.keys())


def _names_by_parameter(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in parameters_by_name(model).items():
        names.setdefault(parameter, []).append(name)
    return names


@around(
    Trainer,
    "_save_optimizer_and_scheduler",
    why="In one process a PEFT model's checkpoint lacks whatever trains beside the adapter.",
    until="Never.",
)
def save_optimizer(original: Original, self: Any, output_dir: str) -> None:
    if not _uses_engine(self):
        return original(self, output_dir)
    left_out = vars(self)[_LEFT_OUT]() if _LEFT_OUT in vars(self) else _left_out(self, Path(output_dir))
    if saves_adapter(self.model) and not self.is_fsdp_enabled:
        one_name_each = {id(value): (name, value) for name, value in entries_of(self.model, left_out).items()}
        weights = {name: dequantized(value).detach().cpu().contiguous() for name, value in one_name_each.values()}
        save(weights, Path(output_dir, TRAINED_WEIGHTS), safe_serialization=True)
    with checkpointing_all_but(left_out):
        return original(self, output_dir)


@around(
    Trainer,
    "train",
    why="It resumes from an unfinished checkpoint, and goes on without the optimizer if that file is missing.",
    until="Never.",
)
def train(original: Original, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not uses_kt(self) or not resume_from_checkpoint:
        return original(self, resume_from_checkpoint, *args, **kwargs)
    is_latest = resume_from_checkpoint is True
    folder = commit.latest(Path(self.args.output_dir), "-") if is_latest else resume_from_checkpoint
    if folder is None:
        raise ValueError(f"{self.args.output_dir} holds no whole checkpoint. Start without `resume_from_checkpoint`.")
    checkpoint = open_checkpoint(self.accelerator, Path(folder))
    checkpoint.announce_other_ranks()
    with shadowed(self, **{_RESUMED: checkpoint}):
        return original(self, os.fspath(folder), *args, **kwargs)


def _ours_to_load(trainer: Any, folder: Any) -> Checkpoint | None:
    """A checkpoint without a manifest is left to Trainer, as are kt-kernel's experts."""
    if folder is None or not _uses_engine(trainer):
        return None
    checkpoint = vars(trainer).get(_RESUMED)
    if checkpoint is None or checkpoint.folder != Path(folder):
        checkpoint = open_checkpoint(trainer.accelerator, Path(folder))
    return checkpoint if checkpoint.manifest else None


def _load_weights(trainer: Any, folder: Any, with_optimizer: bool = False) -> bool:
    if (checkpoint := _ours_to_load(trainer, folder)) is None:
        return False
    left_out = checkpoint.left_out_of(trainer.model)
    has_optimizer = checkpoint.find(*checkpoint.optimizer_files()) is not None
    is_in_model_names = checkpoint.saved_ranks == 1 and not saves_adapter(trainer.model)
    if not (has_optimizer or is_in_model_names):  # `save_only_model`, so under the base model's or PEFT's names
        return False
    load = checkpoint.model_loader(trainer.model, left_out)
    if with_optimizer and has_optimizer:  # only checked here, since Trainer loads it later
        if trainer.optimizer is None:
            trainer.create_optimizer()
        checkpoint.optimizer_loader(trainer.model, trainer.optimizer)
    load()
    return True


WHY_LOAD = "It knows only the layout that it writes, and does not check the base model."


@around(Trainer, "_load_from_checkpoint", why=WHY_LOAD, until="Never.")
def load_weights(original: Original, self: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
    if uses_kt(self) and not self.is_fsdp_enabled:  # Trainer does not move a quantized model, so it may still be plain
        place_experts(self.accelerator, self.model)
        baseline.record_baselines(self.model)  # Trainer prepares it only afterwards
    if not _load_weights(self, resume_from_checkpoint, with_optimizer=_RESUMED in vars(self)):
        original(self, resume_from_checkpoint, *args, **kwargs)


@around(Trainer, "_load_best_model", why=WHY_LOAD, until="Never.")
def load_best_model(original: Original, self: Any) -> None:
    if not _load_weights(self, self.state.best_model_checkpoint):
        original(self)


@around(Trainer, "_load_optimizer_and_scheduler", why=WHY_LOAD, until="Never.")
def load_optimizer(original: Original, self: Any, checkpoint: str | None) -> None:
    _restore_data_order(self)
    ours = _ours_to_load(self, checkpoint)
    if ours is None or not ours.find(*ours.optimizer_files()):
        return original(self, checkpoint)
    ours.optimizer_loader(self.model, self.optimizer)()
    return self.lr_scheduler.load_state_dict(torch.load(ours.folder / ours.require("scheduler.pt"), weights_only=True))


@around(
    Trainer,
    "_issue_warnings_after_load",
    why="A checkpoint whose experts were not loaded gets only a warning, and training goes on without them.",
    until="Trainer converts the names, or refuses such a checkpoint.",
)
def after_load(original: Original, self: Any, load_result: Any) -> None:
    if uses_kt(self):
        trained = {slot.parameter for slot in host_slots(self.model) if slot.parameter.requires_grad}
        names = {name for name, parameter in self.model.named_parameters() if parameter in trained}
        if missing := sorted(names.intersection(load_result.missing_keys)):
            raise ValueError(
                f"The checkpoint has no `{missing[0]}`, so its experts were not loaded. If it was written with KT "
                "off, load it with `from_pretrained`, save it in place with `save_original_format=False`, and resume."
            )
    original(self, load_result)
