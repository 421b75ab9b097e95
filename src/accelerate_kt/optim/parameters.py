"""Tracks the parameters that sharding replaces, because optimizers and scripts still hold the old ones."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from accelerate_kt.distributed.groups import Ranks, expert_parallel_group
from accelerate_kt.kt_kernel.rank_local import is_rank_local
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.parallel.sharding import fill_from_main, owner_of
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.patches.instances import STALE_PARAMETERS


class _Replacement(NamedTuple):
    name: str
    parameter: nn.Parameter


class _Location(NamedTuple):
    name: str
    slot: Slot
    shape: torch.Size  # before sharding


_replacements = WeakIdKeyDictionary()  # from an old parameter to its _Replacement


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    """Return the parameters of all the optimizer's groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def current(parameter: Tensor) -> Tensor:
    """Return what sharding has replaced the parameter with, or else the parameter itself."""
    return _replacements[parameter].parameter if parameter in _replacements else parameter


def require_current(optimizer: Optimizer) -> None:
    """Refuse an optimizer that holds a parameter which sharding has replaced."""
    for parameter in parameters_of(optimizer):
        if parameter in _replacements:
            raise ValueError(
                f"This optimizer holds `{_replacements[parameter].name}` from before the model was sharded, so it "
                "would train nothing. Pass it to `prepare` with the model, or create it after `prepare(model)`."
            )


def drop_state_of_frozen_experts(optimizer: Optimizer, models: Sequence[nn.Module]) -> None:
    """Keep only the chosen experts' part of state that exists before the first step, such as Adagrad's."""
    for layer in [layer for model in models for layer in hosted_layers(model) if layer.chosen is not None]:
        for slot in [slot for slot in layer.slots() if slot.parameter in optimizer.state]:
            state = optimizer.state[slot.parameter]
            if not slot.parameter.requires_grad:
                del optimizer.state[slot.parameter]
            elif split := layer.splits.get(slot):
                stacks = [key for key in state if getattr(state[key], "shape", None) == split.frozen.parameter.shape]
                state.update({key: split.selection.take(state[key]) for key in stacks})


@contextmanager
def rebinding_optimizers(model: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Point the optimizers at the parameters that the block gives the model. Any other one then refuses to step."""
    locations = _locations_in(model)
    # The optimizers let go meanwhile: FSDP2 moves a parameter to the GPU to shard it, and they would keep it there.
    released = [
        (optimizer, group["params"], index, locations[old], optimizer.state.pop(old, {}))
        for optimizer in optimizers
        for group in optimizer.param_groups
        for index, old in enumerate(group["params"])
        if old in locations
    ]
    for _, parameters, index, _, _ in released:
        parameters[index] = None
    try:
        yield
    finally:
        for optimizer, parameters, index, location, state in released:
            parameters[index] = location.slot.parameter
            if state:
                optimizer.state[location.slot.parameter] = state
    for old, (name, slot, _) in locations.items():
        if slot.parameter is not old:
            _replacements[old] = _Replacement(name, slot.parameter)
    _guard_every_optimizer()
    for *_, location, state in released:
        _shard_state(state, location.slot.parameter, location.shape)


def _locations_in(model: nn.Module) -> WeakIdKeyDictionary:
    locations = WeakIdKeyDictionary()
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            locations[parameter] = _Location(f"{path}.{name}".lstrip("."), Slot(module, name), parameter.shape)
    return locations


def _shard_state(state: dict[str, Tensor], new: nn.Parameter, shape: torch.Size) -> None:
    """Shard state that exists before the first step, such as Adagrad's, as its parameter now is."""
    for key, whole in state.items():
        if type(whole) is Tensor and whole.shape == shape and not is_rank_local(new):
            ranks = Ranks() if owner_of(new) is None else expert_parallel_group()
            state[key] = torch.empty_like(new, dtype=torch.promote_types(whole.dtype, new.dtype))
            fill_from_main(state[key], whole if ranks.rank == 0 else None, owner_of(new), ranks)


@functools.cache
def _guard_every_optimizer() -> None:
    """Check each step in the process. An optimizer that `prepare` never sees works under DDP, but not here."""
    STALE_PARAMETERS.install(lambda optimizer, args, kwargs: require_current(optimizer))
