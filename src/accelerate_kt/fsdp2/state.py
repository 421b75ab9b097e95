"""Saving and loading a model with split experts, and its optimizer, under stock names. Everything here is collective.

torch's own functions for this assume one device, and that every rank has a part of every tensor.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import fsdp2_canonicalize_names, is_peft_model
from accelerate.utils.constants import FSDP_MODEL_NAME, OPTIMIZER_NAME
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import StateDictType
from torch.optim import Optimizer

from accelerate_kt.experts.attach import host_slots
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.experts.shards import gather_on_main, owner_of
from accelerate_kt.fsdp2.arrival import require_all_ranks
from accelerate_kt.fsdp2.optimizer import parameters_of, reshard
from accelerate_kt.fsdp2.storage import FullFile, ShardedFolder, Spec, Target, unflatten

Storage = FullFile | ShardedFolder


def storage_for(kind: str, fsdp_plugin: Any, folder: str, index: int, use_dcp: bool) -> Storage:
    """Where upstream keeps the state of the `model` or `optimizer` with this index."""
    stem = FSDP_MODEL_NAME if kind == "model" else OPTIMIZER_NAME
    if fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT:
        return FullFile(Path(folder, f"{stem}_{index}.bin" if index else f"{stem}.bin"), host_ranks())
    if not use_dcp:
        raise ValueError("Split experts cannot be stored with `use_dcp=False`. Leave it out, or use FULL_STATE_DICT.")
    name = f"{stem}_{index}"
    return ShardedFolder(Path(folder) if Path(folder).name == name else Path(folder, name), kind, host_ranks())


def _entries(model: nn.Module, without: Collection[Tensor] = ()) -> dict[str, Any]:
    left_out = {id(tensor) for tensor in without}
    entries = fsdp2_canonicalize_names(model.state_dict(keep_vars=True))
    return {name: value for name, value in entries.items() if id(value) not in left_out}


def _checkpoint_entries(model: nn.Module, adapter_only: bool) -> dict[str, Any]:
    reshard(model)
    is_adapter = adapter_only and is_peft_model(getattr(model, "_orig_mod", model))
    return _entries(model, without=[p for p in model.parameters() if is_adapter and not p.requires_grad])


def _is_here(value: Any) -> bool:
    return owner_of(value) in (None, host_ranks().rank)


def full_state_dict(model: nn.Module, frozen_experts: bool = True) -> dict[str, Any]:
    """Whole CPU tensors on rank 0, and `{}` on the other ranks."""
    require_all_ranks("gather the model's weights")
    frozen = [slot.parameter for slot in host_slots(model) if not (slot.is_adapter or slot.parameter.requires_grad)]
    entries = _entries(model, without=() if frozen_experts else frozen)
    gathered = gather_on_main({name: value for name, value in entries.items() if _is_here(value)}, host_ranks())
    return {name: gathered[name] for name in entries if name in gathered}


def save_model(storage: Storage, model: nn.Module, adapter_only: bool) -> None:
    require_all_ranks("save a checkpoint")
    storage.write({name: value for name, value in _checkpoint_entries(model, adapter_only).items() if _is_here(value)})


@torch.no_grad()
def load_model(storage: Storage, model: nn.Module, adapter_only: bool) -> Any:
    entries, specs = _checkpoint_entries(model, adapter_only), storage.open()
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    with host_ranks().failing_together():
        for name, tensor in tensors.items():
            spec = specs.get((name,))
            if spec is None or (_is_here(tensor) and spec.shape != tensor.shape):
                found = "is missing" if spec is None else f"is {tuple(spec.shape)}, not {tuple(tensor.shape)}"
                raise ValueError(f"In {storage.path}, `{name}` {found}. Load it into the model that it was saved from.")
    targets = {(name,): Target(tensor.detach(), owner_of(tensor)) for name, tensor in tensors.items()}
    extra_state = {path: spec for path, spec in specs.items() if path[0] in entries and path[0] not in tensors}
    loaded = storage.read(targets | {path: Target(_blank(spec)) for path, spec in extra_state.items()})
    # The tensors are in place by now. This hands modules their extra state, and runs their load hooks.
    return set_model_state_dict(model, unflatten(loaded), options=StateDictOptions(strict=False))


def _parameters_by_name(model: nn.Module, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    reshard(model)
    names = {parameter: name for name, parameter in fsdp2_canonicalize_names(dict(model.named_parameters())).items()}
    if any(parameter not in names for parameter in parameters_of(optimizer)):
        raise ValueError("This optimizer holds parameters of another model. Give each model an optimizer of its own.")
    return {names[parameter]: parameter for parameter in parameters_of(optimizer)}


def save_optimizer(storage: Storage, model: nn.Module, optimizer: Optimizer) -> None:
    parameters, indexed = _parameters_by_name(model, optimizer), optimizer.state_dict()
    names = list(parameters)
    state = {
        name: indexed["state"][index]
        for index, name in enumerate(names)
        if indexed["state"].get(index) and _is_here(parameters[name])
    }
    groups = [{**group, "params": [names[index] for index in group["params"]]} for group in indexed["param_groups"]]
    storage.write({"state": state, "param_groups": groups})


@torch.no_grad()
def load_optimizer(storage: Storage, model: nn.Module, optimizer: Optimizer) -> None:
    parameters = _parameters_by_name(model, optimizer)
    # The checkpoint says which state exists. An expert that has had no tokens yet may have none.
    targets = {}
    for path, spec in storage.open().items():
        parameter = parameters.get(path[1]) if path[0] == "state" else None
        targets[path] = Target(_blank(spec, parameter), owner_of(parameter))
    saved = unflatten(storage.read(targets))

    indices = {name: index for index, name in enumerate(parameters)}
    groups = [{**group, "params": [indices.get(name) for name in group["params"]]} for group in saved["param_groups"]]
    if [group["params"] for group in groups] != [group["params"] for group in optimizer.state_dict()["param_groups"]]:
        raise ValueError(
            f"The optimizer in {storage.path} has other parameter groups than this one. Build it as it was when saved."
        )
    state = {indices[name]: values for name, values in saved.get("state", {}).items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _blank(spec: Spec | None, parameter: Tensor | None = None) -> Tensor | None:
    """Room for a saved tensor, spread like `parameter` if it has that shape."""
    if spec is None:
        return None
    if parameter is not None and (spec.shape == parameter.shape or not _is_here(parameter)):
        return torch.empty_like(parameter, dtype=spec.dtype)
    return torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
