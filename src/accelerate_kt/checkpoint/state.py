"""`Accelerator.save_state` and `load_state`, with KT on or for a checkpoint that has a manifest.

Upstream still writes the small files, such as the scheduler's and the random state, and reads them back.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import accelerate.accelerator
import torch
from accelerate import Accelerator
from accelerate.utils import fsdp2_canonicalize_names
from accelerate.utils.constants import SCALER_NAME, SCHEDULER_NAME
from torch import Tensor, nn

from accelerate_kt.checkpoint import commit, dataloader, fsdp, manifest
from accelerate_kt.checkpoint.dataloader import prepared_loaders
from accelerate_kt.checkpoint.load import Checkpoint
from accelerate_kt.checkpoint.plan import CheckpointPlan, without_frozen_experts
from accelerate_kt.checkpoint.state_dict import entries_of
from accelerate_kt.checkpoint.storage import load_plain_values
from accelerate_kt.kt_kernel.rank_local import expects_rank_local
from accelerate_kt.moe.trainable import named_splits
from accelerate_kt.moe.weights.storage import dequantized
from accelerate_kt.patches.instances import (
    GET_STATE_DICT,
    LOAD_CUSTOM_STATE,
    LOADER_LOAD_STATE_DICT,
    SAVE_ACCELERATOR_STATE,
)
from accelerate_kt.patching.patch import Original, activate
from accelerate_kt.utils.overriding import overridden
from accelerate_kt.utils.paths import StrPath
from accelerate_kt.utils.weight_files import RANDOM_STATE, SAFE, TRAINED, custom_state_file, data_order_file


def save_state(
    accelerator: Accelerator, upstream: Original, output_dir: StrPath | None, *args: Any, **kwargs: Any
) -> Path:
    """Save a checkpoint atomically, without unchanged frozen experts, and then delete old ones. Collective."""
    project = accelerator.project_configuration
    is_automatic = project.automatic_checkpoint_naming
    if is_automatic:
        output_dir = _run_folder(accelerator) / f"checkpoint_{project.iteration}"
    elif output_dir is None:
        raise ValueError("Give `save_state` a folder, or set `automatic_checkpoint_naming` in ProjectConfiguration.")
    folder = Path(output_dir)
    with commit.saving(folder) as draft:
        ranks, old = commit.job_ranks(), []
        with ranks.failing_together():
            if is_automatic and draft.is_writer:
                old = _beyond_limit(folder, project.total_limit)
        plans = [without_frozen_experts(model, ranks) for model in accelerator._models]
        draft.models = [plan.manifest_entry(ranks) for plan in plans]
        with ExitStack() as stack:
            stack.enter_context(overridden(project, automatic_checkpoint_naming=False, iteration=project.iteration))
            if accelerator.is_fsdp2:
                stack.enter_context(fsdp.saving_by_plan(plans, accelerate.accelerator))
            else:
                stack.enter_context(_saving_by_plan_in_one_process(plans, accelerator, folder))
            for loader in prepared_loaders(accelerator) if ranks.size > 1 else ():  # or all ranks write one file
                stack.enter_context(overridden(loader, use_stateful_dataloader=False))
            upstream(str(draft.path), *args, **kwargs)
        if states := [dataloader.state_of(loader) for loader in prepared_loaders(accelerator)]:
            torch.save(states, draft.path / data_order_file(ranks.rank))
    project.iteration += 1
    activate("transformers.saving")
    with ranks.failing_together():
        if is_automatic and draft.is_writer:
            commit.remove_old(folder.parent, old)
    return folder


def _run_folder(accelerator: Accelerator) -> Path:
    return Path(accelerator.project_dir, "checkpoints")


def _beyond_limit(folder: Path, total_limit: int | None) -> list[Path]:
    """Return the checkpoints to delete once `folder` is committed. Upstream deletes the same ones, but first."""
    whole = [other for other in commit.numbered(folder.parent) if commit.is_finished(other)]
    old = [] if total_limit is None else whole[: max(len(whole) + 1 - total_limit, 0)]
    if folder in whole and folder not in old:
        raise ValueError(
            f"{folder} already exists. Resume with `load_state()`, choose another `project_dir`, or set "
            "`project_configuration.iteration` to a number that is free."
        )
    return [other for other in old if other != folder]


@contextmanager
def _saving_by_plan_in_one_process(
    plans: list[CheckpointPlan], accelerator: Accelerator, folder: Path
) -> Iterator[None]:
    """Bind the plans into the functions with which upstream collects and writes unsharded weights.

    The user's hooks run between the two. They get whole state dicts, and may move, rename or replace entries, so those
    to leave out are found by name first, and dropped by identity afterward.
    """
    get_state_dict, save_accelerator_state = accelerator.get_state_dict, accelerate.accelerator.save_accelerator_state
    unmarked = list(plans)  # upstream asks for each model once, in this order, before any hook can
    left_out: dict[int, Tensor] = {}

    def collect(*args: Any, **kwargs: Any) -> dict[str, Any]:
        state = get_state_dict(*args, **kwargs)
        if unmarked:
            plan = unmarked.pop(0)
            names = plan.left_out
            if named_splits(plan.model):  # as they are held, and not joined
                state = {name: v.detach() if isinstance(v, Tensor) else v for name, v in entries_of(plan.model).items()}
            left_out.update({id(value): value for n, value in fsdp2_canonicalize_names(state).items() if n in names})
        return state

    def write(draft: str, states: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Path:
        is_partial = [any(id(value) in left_out for value in state.values()) for state in states]
        for state in states:
            for name, value in list(state.items()):
                if id(value) in left_out:
                    del state[name]
                elif isinstance(value, Tensor):
                    state[name] = dequantized(value)
        location = save_accelerator_state(draft, states, *args, **kwargs)
        # A file that lacks weights, or that would replace a saved model, must not have a whole model's name.
        for index, lacks_weights in enumerate(is_partial):
            for whole, trained in TRAINED.items():
                if (path := location / whole.of_model(index)).exists() and (lacks_weights or _holds_a_model(folder)):
                    path.rename(location / trained.of_model(index))
        return location

    with GET_STATE_DICT.during(accelerator, collect), SAVE_ACCELERATOR_STATE.during(accelerate.accelerator, write):
        yield


def _holds_a_model(folder: Path) -> bool:
    """Return whether the folder has a saved model, other than the weights of the checkpoint that is being replaced."""
    names = {name for files in TRAINED for name in (files.single, files.index_file) if (folder / name).exists()}
    if earlier := manifest.read_if_valid(folder):
        return bool(names - earlier["files"].keys())
    is_upstream_checkpoint = (folder / RANDOM_STATE).exists() and not (folder / "config.json").exists()
    return bool(names) and not (is_upstream_checkpoint and SAFE.index_file not in names)


def load_state(
    accelerator: Accelerator,
    upstream: Original,
    input_dir: StrPath | None,
    load_kwargs: dict[str, Any] | None,
    **model_options: Any,
) -> None:
    """Check a checkpoint of any layout and number of ranks against this job, and only then load it. Collective."""
    folder = _latest(accelerator) if input_dir is None else Path(os.path.expanduser(input_dir))
    checkpoint, load_kwargs = Checkpoint(accelerator, folder), load_kwargs or {}
    _require_small_files(accelerator, checkpoint)
    loaders = prepared_loaders(accelerator)
    loader_states = checkpoint.loader_states(**load_kwargs)
    custom_states = _custom_states(accelerator, folder, load_kwargs.get("weights_only", True))
    has_own_files = any(map(expects_rank_local, accelerator._models))
    with ExitStack() as stack:
        stack.enter_context(
            LOAD_CUSTOM_STATE.during(accelerate.accelerator, lambda obj, _, i: obj.load_state_dict(custom_states[i]))
        )
        for loader in loaders:
            load_position = functools.partial(dataloader.load_position, loader)
            stack.enter_context(LOADER_LOAD_STATE_DICT.during(loader, load_position))
        if not (has_own_files and checkpoint.has_upstream_layout):
            _load_models_and_optimizers(accelerator, checkpoint, load_kwargs, model_options.get("strict", True))
            hooks = accelerator._load_model_state_pre_hook if accelerator.is_fsdp2 else {}  # otherwise they have run
            stack.enter_context(overridden(accelerator, _models=[], _optimizers=[], _load_model_state_pre_hook=hooks))
        upstream(str(folder), load_kwargs, **model_options)
    for loader, state in zip(loaders, loader_states, strict=False):
        dataloader.restore(loader, state, with_position=checkpoint.has_same_ranks)
    _continue_numbering(accelerator)
    checkpoint.announce_other_ranks()
    activate("transformers.saving")


def _latest(accelerator: Accelerator) -> Path:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("Give `load_state` a folder, or set `automatic_checkpoint_naming` in ProjectConfiguration.")
    if (folder := commit.latest_on_rank_0(_run_folder(accelerator), "_")) is None:
        raise FileNotFoundError(f"{_run_folder(accelerator)} holds no complete checkpoint. Start without `load_state`.")
    return folder


def _require_small_files(accelerator: Accelerator, checkpoint: Checkpoint) -> None:
    """Raise now for the missing files that upstream would notice only after the weights have changed."""
    for index in range(len(accelerator._schedulers)):
        checkpoint.require(f"{SCHEDULER_NAME}_{index}.bin" if index else f"{SCHEDULER_NAME}.bin")
    if accelerator.scaler is not None:
        checkpoint.require(SCALER_NAME)
    for index in range(count := len(accelerator._custom_objects)):
        checkpoint.require(custom_state_file(index))
    if surplus := checkpoint.find(custom_state_file(count)):
        raise RuntimeError(
            f"{checkpoint.folder} has {surplus}, but only {count} objects are registered, so nothing was loaded. Call "
            "`register_for_checkpointing` as when it was saved."
        )


def _custom_states(accelerator: Accelerator, folder: Path, weights_only: bool) -> list[object]:
    """Read the states of the objects given to `register_for_checkpointing`, which upstream would unpickle freely."""
    paths = [folder / custom_state_file(index) for index in range(len(accelerator._custom_objects))]
    remedy = " Or, if you trust the checkpoint, pass `load_kwargs={'weights_only': False}` to `load_state`."
    with commit.job_ranks().failing_together():
        states = [load_plain_values(p, str(p), remedy, map_location="cpu", weights_only=weights_only) for p in paths]
    return states


def _load_models_and_optimizers(
    accelerator: Accelerator, checkpoint: Checkpoint, load_kwargs: dict[str, Any], strict: bool
) -> None:
    """Check all weights and optimizer states first, so that a fault leaves every one as it was."""
    models = list(accelerator._models)
    left_out = [p for index, model in enumerate(models) for p in checkpoint.plan_for(model, index).left_out.values()]
    if not accelerator.is_fsdp2:  # a hook may load a model by itself, and then takes it off the list
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(models, str(checkpoint.folder))
    loads = [checkpoint.model_loader(model, left_out, index, strict) for index, model in enumerate(models)]
    for index, optimizer in enumerate(accelerator._optimizers):
        model = accelerator._models[index] if index < len(accelerator._models) else nn.Module()
        loads.append(checkpoint.optimizer_loader(model, optimizer, index, **load_kwargs))
    for load in loads:
        load()


def _continue_numbering(accelerator: Accelerator) -> None:
    """Number later checkpoints after the existing ones. Upstream restarts at 0, so they would pass for the oldest."""
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming:
        numbers = [commit.number_of(folder) or 0 for folder in commit.numbered(_run_folder(accelerator))]
        if numbers := commit.job_ranks().broadcast(numbers):
            project.iteration = max(project.iteration, numbers[-1] + 1)
