"""`Accelerator.save_state` and `load_state` with KT on. Upstream still writes the files, into a draft."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import accelerate.accelerator
import torch
from accelerate.utils import load
from accelerate.utils.constants import SCALER_NAME, SCHEDULER_NAME

from accelerate_kt.checkpoints import base_model, custom_state, data_order, folders, manifest, one_process, together
from accelerate_kt.checkpoints.reading import Checkpoint
from accelerate_kt.checkpoints.transformers_saving import patch_saving
from accelerate_kt.experts.registry import kernel_wrappers
from accelerate_kt.fsdp2.rank_local import has_rank_local
from accelerate_kt.fsdp2.save_load import checkpointing_all_but
from accelerate_kt.overriding import overridden, shadowed


def save_state(accelerator: Any, upstream: Callable[..., Any], output_dir: Any, *args: Any, **kwargs: Any) -> Path:
    project = accelerator.project_configuration
    is_automatic = project.automatic_checkpoint_naming
    if not is_automatic and output_dir is None:
        raise ValueError("Give `save_state` a folder, or set `automatic_checkpoint_naming` in ProjectConfiguration.")
    folder = _run_folder(accelerator) / f"checkpoint_{project.iteration}" if is_automatic else Path(output_dir)
    with together.saving(folder) as draft:
        ranks, old = together.job_ranks(), []
        with ranks.failing_together():
            if is_automatic and draft.is_writer:
                old = _replaced_by(folder, project.total_limit)
        left_out = [p for model in accelerator._models for p in base_model.unchanged_frozen_experts(model, ranks)]
        draft.models = [base_model.describe(model, left_out, ranks) for model in accelerator._models]
        with ExitStack() as stack:
            stack.enter_context(overridden(project, automatic_checkpoint_naming=False, iteration=project.iteration))
            stack.enter_context(checkpointing_all_but(left_out))
            stack.enter_context(one_process.leaving_out(accelerator, left_out, draft.path, folder))
            for loader in prepared_loaders(accelerator) if ranks.size > 1 else ():  # or all ranks write one file
                stack.enter_context(overridden(loader, use_stateful_dataloader=False))
            upstream(str(draft.path), *args, **kwargs)
        if places := [data_order.state_of(loader) for loader in prepared_loaders(accelerator)]:
            torch.save(places, draft.path / manifest.data_order(ranks.rank))
    project.iteration += 1
    patch_saving()
    with ranks.failing_together():
        if is_automatic and draft.is_writer:
            folders.clear_out(folder.parent, old)
    return folder


def _run_folder(accelerator: Any) -> Path:
    return Path(accelerator.project_dir, "checkpoints")


def _replaced_by(folder: Path, total_limit: int | None) -> list[Path]:
    """The checkpoints that go once `folder` is whole. Upstream deletes the same ones, but first."""
    whole = [other for other in folders.numbered(folder.parent) if folders.is_finished(other)]
    old = [] if total_limit is None else whole[: max(len(whole) + 1 - total_limit, 0)]
    if folder in whole and folder not in old:
        raise ValueError(
            f"{folder} already exists. Resume with `load_state()`, choose another `project_dir`, or set "
            "`project_configuration.iteration` to a number that is free."
        )
    return [other for other in old if other != folder]


def prepared_loaders(accelerator: Any) -> list[Any]:
    return [loader for loader in accelerator._dataloaders if hasattr(loader, "base_dataloader")]


def load_state(
    accelerator: Any, upstream: Callable[..., Any], input_dir: Any, load_kwargs: Any, **model_options: Any
) -> None:
    folder = _latest(accelerator) if input_dir is None else Path(os.path.expanduser(input_dir))
    checkpoint = open_checkpoint(accelerator, folder)
    load_kwargs = load_kwargs or {}
    _require_small_files(accelerator, checkpoint)
    places = saved_places(accelerator, checkpoint, load_kwargs)
    custom = _custom_states(accelerator, checkpoint, load_kwargs)
    has_own_files = any(has_rank_local(model) or kernel_wrappers(model) for model in accelerator._models)
    with ExitStack() as stack:
        stack.enter_context(
            overridden(accelerate.accelerator, load_custom_state=lambda obj, _, at: obj.load_state_dict(custom[at]))
        )
        for loader in prepared_loaders(accelerator):
            stack.enter_context(shadowed(loader, load_state_dict=functools.partial(data_order.load_position, loader)))
        if has_own_files and checkpoint.is_upstreams_layout:
            upstream(str(folder), load_kwargs, **model_options)
        else:
            _load_checked(accelerator, checkpoint, upstream, load_kwargs, model_options)
    for loader, place in zip(prepared_loaders(accelerator), places, strict=False):
        data_order.restore(loader, place, with_position=checkpoint.has_same_ranks)
    _continue_numbering(accelerator)
    checkpoint.announce_other_ranks()
    patch_saving()


def open_checkpoint(accelerator: Any, folder: Path) -> Checkpoint:
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    return Checkpoint(folder, prefers_shards="SHARDED" in str(getattr(plugin, "state_dict_type", "")))


def _latest(accelerator: Any) -> Path:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("Give `load_state` a folder, or set `automatic_checkpoint_naming` in ProjectConfiguration.")
    if (folder := together.latest(_run_folder(accelerator), "_")) is None:
        raise FileNotFoundError(f"{_run_folder(accelerator)} holds no whole checkpoint. Start without `load_state`.")
    return folder


def _require_small_files(accelerator: Any, checkpoint: Checkpoint) -> None:
    """Upstream misses these only after it has loaded the weights."""
    for index in range(len(accelerator._schedulers)):
        checkpoint.require(f"{SCHEDULER_NAME}_{index}.bin" if index else f"{SCHEDULER_NAME}.bin")
    if accelerator.scaler is not None:
        checkpoint.require(SCALER_NAME)
    for index in range(count := len(accelerator._custom_objects)):
        checkpoint.require(custom_state.file_name(index))
    if surplus := checkpoint.find(custom_state.file_name(count)):
        raise RuntimeError(
            f"{checkpoint.folder} has {surplus}, but only {count} objects are registered, so nothing was loaded. Call "
            "`register_for_checkpointing` as when it was saved."
        )


def _custom_states(accelerator: Any, checkpoint: Checkpoint, load_kwargs: dict[str, Any]) -> list[Any]:
    paths = [checkpoint.folder / custom_state.file_name(index) for index in range(len(accelerator._custom_objects))]
    with together.job_ranks().failing_together():
        states = [custom_state.read(path, load_kwargs.get("weights_only", True)) for path in paths]
    return states


def saved_places(accelerator: Any, checkpoint: Checkpoint, load_kwargs: dict[str, Any]) -> list[dict[str, Any]]:
    ranks, places = together.job_ranks(), []
    with ranks.failing_together():
        path = checkpoint.folder / manifest.data_order(ranks.rank if checkpoint.has_same_ranks else 0)
        if prepared_loaders(accelerator) and path.exists():
            places = load(path, **load_kwargs)
    return places


def _load_checked(
    accelerator: Any,
    checkpoint: Checkpoint,
    upstream: Callable[..., Any],
    load_kwargs: dict[str, Any],
    model_options: dict[str, Any],
) -> None:
    """Check the weights and optimizers, then load them, and leave the rest to upstream."""
    models = list(accelerator._models)
    left_out = [p for index, model in enumerate(models) for p in checkpoint.left_out_of(model, index)]
    if not accelerator.is_fsdp2:  # a hook may load a model by itself, and then takes it off the list
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(models, str(checkpoint.folder))
    strict = model_options.get("strict", True)
    loaders = [checkpoint.model_loader(model, left_out, index, strict) for index, model in enumerate(models)]
    for index, optimizer in enumerate(accelerator._optimizers):
        model = accelerator._models[index] if index < len(accelerator._models) else torch.nn.Module()
        loaders.append(checkpoint.optimizer_loader(model, optimizer, index, **load_kwargs))
    for loader in loaders:
        loader()
    hooks = accelerator._load_model_state_pre_hook if accelerator.is_fsdp2 else {}
    with overridden(accelerator, _models=[], _optimizers=[], _load_model_state_pre_hook=hooks):
        upstream(str(checkpoint.folder), load_kwargs, **model_options)


def _continue_numbering(accelerator: Any) -> None:
    """Upstream starts again at 0, so later checkpoints would pass for the oldest."""
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming:
        numbers = [folders.number_of(f) or 0 for f in folders.numbered(_run_folder(accelerator))]
        if numbers := together.job_ranks().from_rank_0(numbers):
            project.iteration = max(project.iteration, numbers[-1] + 1)
