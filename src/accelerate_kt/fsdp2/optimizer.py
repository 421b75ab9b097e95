"""Keeping optimizers in step with a model whose parameters sharding replaces."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from accelerate_kt.experts.layer import Slot
from accelerate_kt.experts.ranks import HostRanks
from accelerate_kt.experts.shards import fill_from_main, owner_of
from accelerate_kt.fsdp2.replaced import Replacement, replacements


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, `parameters()` gives FSDP2's gathered copies, not the optimizer's."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def following_parameters(model: nn.Module, optimizers: Sequence[Optimizer], ranks: HostRanks) -> Iterator[None]:
    """Around sharding: afterwards the optimizers hold the new parameters, and any other one refuses to step."""
    places = WeakIdKeyDictionary()
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            places[parameter] = f"{path}.{name}".lstrip("."), Slot(module, name), parameter.shape
    yield
    for old, (name, slot, _) in places.items():
        if slot.parameter is not old:
            replacements[old] = Replacement(name, slot.parameter)
    _watch_every_optimizer()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                if old in replacements and old in places:
                    _, slot, shape = places[old]
                    group["params"][index] = slot.parameter
                    _move_state(optimizer, old, slot.parameter, shape, ranks)


def _move_state(
    optimizer: Optimizer, old: nn.Parameter, new: nn.Parameter, shape: torch.Size, ranks: HostRanks
) -> None:
    """Some optimizers, such as Adagrad, have state before their first step."""
    for key, value in optimizer.state.pop(old, {}).items():
        if isinstance(value, torch.Tensor) and value.shape == shape:
            whole, value = value, torch.empty_like(new, dtype=torch.promote_types(value.dtype, new.dtype))
            fill_from_main(value, whole if ranks.rank == 0 else None, owner_of(new), ranks)
        optimizer.state[new][key] = value


@functools.cache
def _watch_every_optimizer() -> None:
    """An optimizer that `prepare` never sees works under DDP, but here it would silently train nothing."""
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: _require_current(optimizer))


def _require_current(optimizer: Optimizer) -> None:
    for parameter in parameters_of(optimizer):
        if parameter in replacements:
            raise ValueError(
                f"This optimizer holds `{replacements[parameter].name}` from before the model was sharded, so it "
                "would train nothing. Pass it to `prepare` with the model, or create it after `prepare(model)`."
            )


def adapt_optimizer(optimizer: Optimizer, models: Sequence[nn.Module]) -> None:
    """Check an optimizer against the sharded models, and let it step over tensors of different kinds."""
    if not models:
        raise ValueError("Under FSDP2 the model comes first. Pass it to `prepare` with the optimizer, or before it.")
    _require_current(optimizer)
    known = {parameter: name for model in models for name, parameter in model.named_parameters()}
    if outside := [parameter for parameter in parameters_of(optimizer) if parameter not in known]:
        raise ValueError(
            f"The optimizer holds {len(outside)} tensors that are not parameters of a prepared model, so their "
            "gradients would not be averaged over ranks. Register them on the model before `prepare`."
        )
    for parameter in parameters_of(optimizer):
        if parameter.requires_grad and not isinstance(parameter, DTensor) and owner_of(parameter) is None:
            raise ValueError(
                f"`{known[parameter]}` is not sharded, so its gradients would not be averaged over ranks. Add it to "
                "the model before the first `prepare`, and keep it out of `ignored_modules`."
            )
    _StepByKind(getattr(optimizer, "optimizer", optimizer))


class _StepByKind:
    """Splits parameter groups by mesh for the length of a step, since fused and foreach kernels cannot mix meshes.

    Schedulers and checkpoints still see the user's own groups.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._groups: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []
        optimizer.register_step_pre_hook(self._split)
        optimizer.register_step_post_hook(self._join)

    def _split(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._join(optimizer, args, kwargs)  # in case the last step raised
        for group in optimizer.param_groups:
            by_mesh = defaultdict(list)
            for parameter in group["params"]:
                by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
            self._groups.append((group, [{**group, "params": parameters} for parameters in by_mesh.values()]))
        optimizer.param_groups = [part for _, parts in self._groups for part in parts]

    def _join(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._groups:
            for group, parts in self._groups:
                for part in parts[:1]:  # some optimizers keep counters in the group
                    group.update(part, params=group["params"])
            optimizer.param_groups, self._groups = [group for group, _ in self._groups], []
