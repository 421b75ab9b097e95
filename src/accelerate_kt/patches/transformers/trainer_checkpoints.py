"""Patches that make `Trainer`'s checkpoints atomic and verified with KT on. It still writes most files itself."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
from accelerate.utils import save
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel, Trainer, trainer_utils

from accelerate_kt.checkpoint import base_model, commit, dataloader, fsdp
from accelerate_kt.checkpoint.dataloader import prepared_loaders
from accelerate_kt.checkpoint.load import Checkpoint
from accelerate_kt.checkpoint.plan import CheckpointPlan, without_frozen_base, without_frozen_experts
from accelerate_kt.checkpoint.pretrained import saves_adapter
from accelerate_kt.moe.attach import host_slots
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.trainable import has_chosen_experts
from accelerate_kt.moe.weights.storage import dequantized
from accelerate_kt.patches.instances import (
    GET_OUTPUT_DIR,
    PUSH_FROM_CHECKPOINT,
    SAVE_MODEL,
    SAVE_OPTIMIZER_AND_SCHEDULER,
    SAVE_PRETRAINED,
)
from accelerate_kt.patches.transformers.trainer import uses_kt
from accelerate_kt.patching.checks import marker
from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.prepare.steps import place_experts
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.overriding import overridden
from accelerate_kt.utils.paths import StrPath
from accelerate_kt.utils.record import record_of, update_record
from accelerate_kt.utils.weight_files import ADAPTER_WEIGHTS, SAFE, TRAINED_WEIGHTS, TRAINER_STATE, data_order_file
from accelerate_kt.watchdog.rank import reporting_failures

Trial = Any  # of whichever hyperparameter search library is in use
_WHY_LOAD = "It knows only the layout that it writes, and does not check the base model."


@functools.cache
def apply_patches() -> None:
    apply_module(__name__, aliases_in="transformers.trainer", feature=Feature.TRAINER)


def _model_of(trainer: Trainer) -> nn.Module:
    assert trainer.model is not None
    return trainer.model


def _uses_engine(trainer: Trainer) -> bool:
    """Return whether we run the model's experts. transformers-kt stores kt-kernel's in its own way."""
    return uses_kt(trainer) and bool(hosted_layers(_model_of(trainer)))


@around(
    Trainer,
    "_save_checkpoint",
    why="A kill leaves half a checkpoint, which then counts as the latest. In one process it writes experts under "
    "names that it cannot load.",
    until="Never.",
)
def save_checkpoint(
    original: Original, self: Trainer, model: nn.Module, trial: Trial, *args: Any, **kwargs: Any
) -> None:
    if not uses_kt(self):
        return original(self, model, trial, *args, **kwargs)
    run = self._get_output_dir(trial=trial)
    folder = os.path.join(run, f"checkpoint-{self.state.global_step}")
    with commit.saving(Path(folder)) as draft:
        make_plan = functools.cache(functools.partial(_plan, self, draft.path))  # called once the adapter is written
        save_planned = functools.partial(_save_training_state, self, self._save_optimizer_and_scheduler, make_plan)
        save_without_model = functools.partial(_save_without_model, self, make_plan)
        with (
            reporting_failures(commit.job_ranks()),
            GET_OUTPUT_DIR.during(self, lambda trial: str(draft.path.parent)),
            PUSH_FROM_CHECKPOINT.during(self, lambda _: None),
            SAVE_OPTIMIZER_AND_SCHEDULER.during(self, save_planned) if _uses_engine(self) else nullcontext(),
            SAVE_MODEL.during(self, save_without_model) if _trains_chosen_weights(self) else nullcontext(),
            overridden(self.state, best_model_checkpoint=self.state.best_model_checkpoint),
            nullcontext() if self.is_fsdp_enabled else _in_model_names(_model_of(self)),
        ):
            original(self, model, trial, *args, **kwargs)
            is_best = self.state.best_model_checkpoint == str(draft.path)
        if _uses_engine(self):
            draft.models = [make_plan().manifest_entry(commit.job_ranks())]
        _save_data_order(self, draft.path)
        best = os.path.join(run, f"checkpoint-{self.state.best_global_step}")
        if is_best or (self.state.best_global_step and os.path.isdir(best)):  # Trainer looked beside the draft
            self.state.best_model_checkpoint = best
            if self.args.should_save:
                self.state.save_to_json(str(draft.path / TRAINER_STATE))
    if self.args.push_to_hub:
        if _trains_chosen_weights(self) and self.args.hub_strategy == "every_save":
            announce(
                "A checkpoint of chosen experts holds no whole model to push. `hub_strategy='checkpoint'` pushes it."
            )
        self._push_from_checkpoint(folder)
    with commit.job_ranks().failing_together():
        if draft.is_writer:
            commit.remove_old(Path(run), _beyond_limit(self, Path(folder)))
    return None


def _plan(trainer: Trainer, draft: Path) -> CheckpointPlan:
    """Decide which frozen weights a resume takes from the base model. Collective."""
    model, ranks = _model_of(trainer), commit.job_ranks()
    if saves_adapter(model):
        in_adapter_files = ranks.broadcast({name for file in draft.rglob(ADAPTER_WEIGHTS) for name in _keys(file)})
        return without_frozen_base(model, in_adapter_files, ranks)
    if trainer.is_fsdp_enabled or _trains_chosen_weights(trainer):
        return without_frozen_experts(model, ranks)
    return CheckpointPlan(model, {})  # one process has already written the whole model


def _trains_chosen_weights(trainer: Trainer) -> bool:
    return has_chosen_experts(model := _model_of(trainer)) and not saves_adapter(model)


def _save_without_model(trainer: Trainer, make_plan: Callable[[], CheckpointPlan], folder: str, **_: object) -> None:
    """Write what `save_model` does, but for the whole model's weights. The plan's come with the optimizer."""
    model: Any = marker(_model_of(trainer), "_orig_mod", trainer.model)
    if trainer.args.should_save:
        is_pretrained = isinstance(model, PreTrainedModel)
        with SAVE_PRETRAINED.during(model, _save_config_of(model)) if is_pretrained else nullcontext():
            trainer._save(folder, state_dict={})
        Path(folder, SAFE.single).unlink(missing_ok=True)
    if trainer.args.save_only_model:
        _save_training_state(trainer, functools.partial(_save_fsdp_weights, trainer), make_plan, folder)


def _save_config_of(model: PreTrainedModel) -> Callable[..., None]:
    return lambda folder, **_: model.config.save_pretrained(folder)


def _save_fsdp_weights(trainer: Trainer, folder: str) -> None:
    if trainer.is_fsdp_enabled:
        accelerator = trainer.accelerator
        transformers.trainer.save_fsdp_model(accelerator.state.fsdp_plugin, accelerator, trainer.model, folder)


def _keys(file: Path) -> list[str]:
    with safe_open(file, "pt") as weights:
        return list(weights.keys())


def _save_training_state(
    trainer: Trainer, save_optimizer: Original, make_plan: Callable[[], CheckpointPlan], output_dir: str
) -> None:
    """Write the optimizer, the scheduler and the weights that the plan holds."""
    plan = make_plan()
    # A norm or a router may train beside an adapter.
    if (saves_adapter(plan.model) or has_chosen_experts(plan.model)) and not trainer.is_fsdp_enabled:
        one_name_each = {id(value): (name, value) for name, value in plan.entries().items()}
        weights = {name: dequantized(value).detach().cpu().contiguous() for name, value in one_name_each.values()}
        save(weights, Path(output_dir, TRAINED_WEIGHTS), safe_serialization=True)
    with fsdp.saving_by_plan([plan], transformers.trainer):
        save_optimizer(output_dir)


def _save_data_order(trainer: Trainer, draft: Path) -> None:
    """Store the training loader's state, and which evaluation sets have started their persistent workers."""
    loaders = prepared_loaders(trainer.accelerator)  # Trainer prepares its training loader first
    if loaders and loaders[0] is trainer.callback_handler.train_dataloader and not trainer.args.save_only_model:
        evaluated = set(record_of(trainer).get("evaluated_sets", ()))
        for key, loader in marker(trainer, "_eval_dataloaders", {}).items():
            if dataloader.workers_have_started(loader):
                evaluated.add(key)
        state = dataloader.state_of(loaders[0]) | {"evaluated": sorted(evaluated)}
        torch.save([state], draft / data_order_file(commit.job_ranks().rank))


def _in_model_names(model: nn.Module) -> AbstractContextManager[None]:
    """Keep `save_pretrained` from renaming experts to their published layout, which a resume does not undo."""
    model = marker(model, "_orig_mod", model)
    if not isinstance(model, PreTrainedModel) or "save_pretrained" in vars(model):
        return nullcontext()
    return SAVE_PRETRAINED.during(model, functools.partial(model.save_pretrained, save_original_format=False))


def _beyond_limit(trainer: Trainer, newest: Path) -> list[Path]:
    """Return the finished checkpoints beyond `save_total_limit`, never the newest or the best."""
    limit = trainer.args.save_total_limit or 0
    ordered = map(Path, trainer_utils.sort_checkpoints(str(newest.parent), use_mtime=True)) if limit > 0 else ()
    whole = [folder for folder in ordered if commit.number_of(folder) is not None and commit.is_finished(folder)]
    kept = {newest.name, Path(trainer.state.best_model_checkpoint or "").name}
    return [folder for folder in whole if folder.name not in kept][: max(len(whole) - limit, 0)]


@around(Trainer, "_finalize_training", why="A kill leaves half of the checkpoint that it deletes.", until="Never.")
def finalize(original: Original, self: Trainer, trial: Trial, *args: Any, **kwargs: Any) -> object:
    if uses_kt(self) and self.args.should_save and self.args.save_total_limit == 1:
        best, run = self.state.best_model_checkpoint, Path(self._get_output_dir(trial))
        if best and os.path.isdir(best):
            others = [folder for folder in run.glob("checkpoint-*") if folder.is_dir() and not folder.samefile(best)]
            commit.remove_old(run, others)
    return original(self, trial, *args, **kwargs)


@around(
    Trainer,
    "train",
    why="It resumes from an unfinished checkpoint, and goes on without the optimizer if that file is missing.",
    until="Never.",
)
def train(
    original: Original, self: Trainer, resume_from_checkpoint: StrPath | bool | None = None, *args: Any, **kwargs: Any
) -> object:
    if not uses_kt(self) or not resume_from_checkpoint:
        return original(self, resume_from_checkpoint, *args, **kwargs)
    run = Path(self.args.output_dir or ".")
    folder = commit.latest_on_rank_0(run, "-") if resume_from_checkpoint is True else resume_from_checkpoint
    if folder is None:
        raise ValueError(
            f"{self.args.output_dir} holds no complete checkpoint. Start without `resume_from_checkpoint`."
        )
    checkpoint = Checkpoint(self.accelerator, Path(folder))
    checkpoint.announce_other_ranks()
    update_record(self, resumed_checkpoint=checkpoint)
    try:
        return original(self, os.fspath(folder), *args, **kwargs)
    finally:
        update_record(self, resumed_checkpoint=None)


def _checkpoint_with_manifest(trainer: Trainer, folder: StrPath | None) -> Checkpoint | None:
    """Open the checkpoint in `folder`. Returns None if Trainer is to load it: without a manifest, or for kt-kernel."""
    if folder is None or not _uses_engine(trainer):
        return None
    checkpoint = record_of(trainer).get("resumed_checkpoint")
    if checkpoint is None or checkpoint.folder != Path(folder):
        checkpoint = Checkpoint(trainer.accelerator, Path(folder))
    return checkpoint if checkpoint.manifest else None


def _load_weights(trainer: Trainer, folder: StrPath | None, with_optimizer: bool = False) -> bool:
    """Load the model's weights, or return False to leave that to Trainer. `with_optimizer` checks that first."""
    if (checkpoint := _checkpoint_with_manifest(trainer, folder)) is None:
        return False
    model = _model_of(trainer)
    left_out = checkpoint.plan_for(model).left_out.values()
    has_optimizer = checkpoint.has_optimizer
    is_in_model_names = (checkpoint.saved_ranks == 1 or has_chosen_experts(model)) and not saves_adapter(model)
    if not (has_optimizer or is_in_model_names):  # `save_only_model`, so under the base model's or PEFT's names
        return False
    load = checkpoint.model_loader(model, left_out)
    if with_optimizer and has_optimizer:  # only checked here, since Trainer loads it later
        if trainer.optimizer is None:
            trainer.create_optimizer()
        assert trainer.optimizer is not None
        checkpoint.optimizer_loader(model, trainer.optimizer)
    load()
    return True


@around(Trainer, "_load_from_checkpoint", why=_WHY_LOAD, until="Never.")
def load_weights(original: Original, self: Trainer, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
    if uses_kt(self) and not self.is_fsdp_enabled:  # Trainer does not move a quantized model, so it may still be plain
        place_experts(self.accelerator, _model_of(self))
        base_model.record_baselines(_model_of(self))  # Trainer prepares it only afterward
    is_resuming = record_of(self).get("resumed_checkpoint") is not None
    if not _load_weights(self, resume_from_checkpoint, with_optimizer=is_resuming):
        original(self, resume_from_checkpoint, *args, **kwargs)


@around(Trainer, "_load_best_model", why=_WHY_LOAD, until="Never.")
def load_best_model(original: Original, self: Trainer) -> None:
    if not _load_weights(self, self.state.best_model_checkpoint):
        original(self)


@around(Trainer, "_load_optimizer_and_scheduler", why=_WHY_LOAD, until="Never.")
def load_optimizer(original: Original, self: Trainer, checkpoint: str | None) -> None:
    _restore_data_order(self)
    ours = _checkpoint_with_manifest(self, checkpoint)
    if ours is None or not ours.has_optimizer:
        return original(self, checkpoint)
    assert self.optimizer is not None and self.lr_scheduler is not None
    ours.optimizer_loader(_model_of(self), self.optimizer)()
    self.lr_scheduler.load_state_dict(torch.load(ours.folder / ours.require("scheduler.pt"), weights_only=True))
    return None


def _restore_data_order(trainer: Trainer) -> None:
    checkpoint = record_of(trainer).get("resumed_checkpoint")
    if checkpoint is None or not checkpoint.has_same_ranks or trainer.args.ignore_data_skip:
        return
    for loader, state in zip(prepared_loaders(trainer.accelerator)[:1], checkpoint.loader_states(), strict=False):
        dataloader.restore(loader, state, with_position=False)
        update_record(trainer, evaluated_sets=state.get("evaluated", []))  # a callback's `save_state` stores none


@around(
    Trainer,
    "_get_dataloader",
    why="After a resume, starting an evaluation's persistent workers again shifts dropout's random numbers.",
    until="Never.",
)
def get_dataloader(original: Original, self: Trainer, *args: Any, **kwargs: Any) -> object:
    loader, evaluated = original(self, *args, **kwargs), record_of(self).get("evaluated_sets", ())
    if any(marker(self, "_eval_dataloaders", {}).get(key) is loader for key in evaluated):
        dataloader.restore_workers(loader, started=True)
    return loader


@around(
    Trainer,
    "_issue_warnings_after_load",
    why="A checkpoint whose experts were not loaded gets only a warning, and training goes on without them.",
    until="Trainer converts the names, or refuses such a checkpoint.",
)
def after_load(original: Original, self: Trainer, load_result: Any) -> None:
    if uses_kt(self):
        trained = {slot.parameter for slot in host_slots(_model_of(self)) if slot.parameter.requires_grad}
        names = {name for name, parameter in _model_of(self).named_parameters() if parameter in trained}
        if missing := sorted(names.intersection(load_result.missing_keys)):
            raise ValueError(
                f"The checkpoint has no `{missing[0]}`, so its experts were not loaded. If it was written with KT "
                "off, load it with `from_pretrained`, save it in place with `save_original_format=False`, and resume."
            )
    original(self, load_result)
