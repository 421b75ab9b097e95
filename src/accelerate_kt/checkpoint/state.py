"""`Accelerator.save_state` and `load_state` with KT on. Upstream still writes the files, into a draft.

The weights' files that upstream's `save_state` writes in one plain process.

Reading the state of objects that were registered for checkpointing. Upstream unpickles it without any limit.
"""

import functools
import os
import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import accelerate.accelerator
import numpy as np
import torch
from accelerate.utils import fsdp2_canonicalize_names, load
from accelerate.utils.constants import SCALER_NAME, SCHEDULER_NAME
from torch import Tensor, nn

from accelerate_kt.checkpoint import base_model, commit, dataloader, manifest
from accelerate_kt.checkpoint.fsdp import checkpointing_all_but
from accelerate_kt.checkpoint.load import Checkpoint
from accelerate_kt.kt_kernel.rank_local import has_rank_local
from accelerate_kt.kt_kernel.wrappers import kernel_wrappers
from accelerate_kt.moe.weights.storage import dequantized
from accelerate_kt.patching.patch import activate
from accelerate_kt.utils.overriding import overridden, shadowed
from accelerate_kt.utils.weight_files import SAFE, TRAINED


def save_state(accelerator: Any, upstream: Callable[..., Any], output_dir: Any, *args: Any, **kwargs: Any) -> Path:
    project = accelerator.project_configuration
    is_automatic = project.automatic_checkpoint_naming
    if not is_automatic and output_dir is None:
        raise ValueError("Give `save_state` a folder, or set `automatic_checkpoint_naming` in ProjectConfiguration.")
    folder = _run_folder(accelerator) / f"checkpoint_{project.iteration}" if is_automatic else Path(output_dir)
    with commit.saving(folder) as draft:
        ranks, old = commit.job_ranks(), []
        with ranks.failing_together():
            if is_automatic and draft.is_writer:
                old = _replaced_by(folder, project.total_limit)
        left_out = [p for model in accelerator._models for p in base_model.unchanged_frozen_experts(model, ranks)]
        draft.models = [base_model.describe(model, left_out, ranks) for model in accelerator._models]
        with ExitStack() as stack:
            stack.enter_context(overridden(project, automatic_checkpoint_naming=False, iteration=project.iteration))
            stack.enter_context(checkpointing_all_but(left_out))
            stack.enter_context(saving_without(accelerator, left_out, draft.path, folder))
            for loader in prepared_loaders(accelerator) if ranks.size > 1 else ():  # or all ranks write one file
                stack.enter_context(overridden(loader, use_stateful_dataloader=False))
            upstream(str(draft.path), *args, **kwargs)
        if places := [dataloader.state_of(loader) for loader in prepared_loaders(accelerator)]:
            torch.save(places, draft.path / manifest.data_order(ranks.rank))
    project.iteration += 1
    activate("transformers.saving")
    with ranks.failing_together():
        if is_automatic and draft.is_writer:
            commit.clear_out(folder.parent, old)
    return folder


def _run_folder(accelerator: Any) -> Path:
    return Path(accelerator.project_dir, "checkpoints")


def _replaced_by(folder: Path, total_limit: int | None) -> list[Path]:
    """The checkpoints that go once `folder` is whole. Upstream deletes the same ones, but first."""
    whole = [other for other in commit.numbered(folder.parent) if commit.is_finished(other)]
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
            stack.enter_context(shadowed(loader, load_state_dict=functools.partial(dataloader.load_position, loader)))
        if has_own_files and checkpoint.is_upstreams_layout:
            upstream(str(folder), load_kwargs, **model_options)
        else:
            _load_checked(accelerator, checkpoint, upstream, load_kwargs, model_options)
    for loader, place in zip(prepared_loaders(accelerator), places, strict=False):
        dataloader.restore(loader, place, with_position=checkpoint.has_same_ranks)
    _continue_numbering(accelerator)
    checkpoint.announce_other_ranks()
    activate("transformers.saving")


def open_checkpoint(accelerator: Any, folder: Path) -> Checkpoint:
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    return Checkpoint(folder, prefers_shards="SHARDED" in str(getattr(plugin, "state_dict_type", "")))


def _latest(accelerator: Any) -> Path:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("Give `load_state` a folder, or set `automatic_checkpoint_naming` in ProjectConfiguration.")
    if (folder := commit.latest(_run_folder(accelerator), "_")) is None:
        raise FileNotFoundError(f"{_run_folder(accelerator)} holds no whole checkpoint. Start without `load_state`.")
    return folder


def _require_small_files(accelerator: Any, checkpoint: Checkpoint) -> None:
    """Upstream misses these only after it has loaded the weights."""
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


def _custom_states(accelerator: Any, checkpoint: Checkpoint, load_kwargs: dict[str, Any]) -> list[Any]:
    paths = [checkpoint.folder / custom_state_file(index) for index in range(len(accelerator._custom_objects))]
    with commit.job_ranks().failing_together():
        states = [read_custom_state(path, load_kwargs.get("weights_only", True)) for path in paths]
    return states


def saved_places(accelerator: Any, checkpoint: Checkpoint, load_kwargs: dict[str, Any]) -> list[dict[str, Any]]:
    ranks, places = commit.job_ranks(), []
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
        numbers = [commit.number_of(f) or 0 for f in commit.numbered(_run_folder(accelerator))]
        if numbers := commit.job_ranks().broadcast(numbers):
            project.iteration = max(project.iteration, numbers[-1] + 1)


States = list[dict[str, Any]]


@contextmanager
def saving_without(accelerator: Any, left_out: Collection[Tensor], draft: Path, folder: Path) -> Iterator[None]:
    """Around upstream's call. A file that lacks weights, or that would replace a saved model, gets another name."""
    parameters = set(left_out)
    dropped: dict[int, Tensor] = {}
    is_partial: list[bool] = []

    def before_hooks(models: list[nn.Module], states: States, path: str) -> None:
        for model, state in zip(models, states, strict=False):
            names = [name for name, p in model.named_parameters(remove_duplicate=False) if p in parameters]
            entries = fsdp2_canonicalize_names(state)
            for name in fsdp2_canonicalize_names(dict.fromkeys(names)).keys() & entries.keys():
                dropped[id(entries[name])] = entries[name]

    def after_hooks(models: list[nn.Module], states: States, path: str) -> None:
        """They may have moved, renamed or replaced entries."""
        for state in states:
            names = [name for name, value in state.items() if id(value) in dropped]
            is_partial.append(bool(names))
            for name in names:
                del state[name]
            state.update({name: dequantized(value) for name, value in state.items() if isinstance(value, Tensor)})

    own: list[Callable[..., None]] = list(accelerator._save_model_state_pre_hook.values())
    with overridden(accelerator, _save_model_state_pre_hook=dict(enumerate([before_hooks, *own, after_hooks]))):
        yield
    for index, lacks_weights in enumerate(is_partial):
        for files, trained in TRAINED.items():
            if (path := draft / files.of_model(index)).exists() and (lacks_weights or _holds_a_model(folder)):
                path.rename(draft / trained.of_model(index))


def _holds_a_model(folder: Path) -> bool:
    """Other than the weights of an earlier checkpoint, which this one is meant to replace."""
    names = {name for files in TRAINED for name in (files.single, files.index_file) if (folder / name).exists()}
    if earlier := manifest.earlier_in(folder):
        return bool(names - earlier["files"].keys())
    is_upstreams = (folder / "random_states_0.pkl").exists() and not (folder / "config.json").exists()
    return bool(names) and not (is_upstreams and SAFE.index_file not in names)


def custom_state_file(index: int) -> str:
    return f"custom_checkpoint_{index}.pkl"


def read_custom_state(path: Path, weights_only: bool) -> Any:
    """Load tensors, NumPy's numbers and Python's plain containers, unless the user allows more."""
    numpy = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0], np.ndarray, np.dtype]
    plain = {*numpy, *(type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"), frozenset, range}
    try:
        with torch.serialization.safe_globals(list(plain - set(torch.serialization.get_safe_globals()))):  # type: ignore[arg-type]
            return torch.load(path, map_location="cpu", weights_only=weights_only)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds more than tensors and plain values, and reading it could run code, so nothing was loaded. "
            "Allow your own classes with `torch.serialization.add_safe_globals`. Or, if you trust the checkpoint, "
            "pass `load_kwargs={'weights_only': False}` to `load_state`."
        ) from error
