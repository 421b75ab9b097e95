"""Parameters that sharding has replaced, and that a script may still hold.

Keeping optimizers in step with a model whose parameters sharding replaces.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from accelerate_kt.distributed.groups import Ranks, expert_parallel_group
from accelerate_kt.fsdp2.replicas import is_replica
from accelerate_kt.kt_kernel.rank_local import has_rank_local, is_rank_local
from accelerate_kt.kt_kernel.wrappers import kernel_wrappers
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.parallel.sharding import fill_from_main, owner_of
from accelerate_kt.utils.log import announce


class Replacement(NamedTuple):
    name: str
    parameter: nn.Parameter


replacements = WeakIdKeyDictionary()  # from the old parameter to its Replacement


def current(parameter: Tensor) -> Tensor:
    return replacements[parameter].parameter if parameter in replacements else parameter


SHARDED_BY_PREPARE = "_kt_sharded_by_prepare"  # in a model that its user sharded, plain parameters are their affair


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def following_parameters(model: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Around sharding: afterwards the optimizers hold the new parameters, and any other one refuses to step."""
    places = _places_in(model)
    # They let go meanwhile. FSDP2 moves a parameter to the GPU to shard it, and they would keep it whole there.
    held: list[Any] = [
        (optimizer, group["params"], index, *places[old], optimizer.state.pop(old, {}))
        for optimizer in optimizers
        for group in optimizer.param_groups
        for index, old in enumerate(group["params"])
        if old in places
    ]
    for _, parameters, index, *_ in held:
        parameters[index] = None
    try:
        yield
    finally:
        for optimizer, parameters, index, _, slot, _, state in held:
            parameters[index] = slot.parameter
            if state:
                optimizer.state[slot.parameter] = state
    for old, (name, slot, _) in places.items():
        if slot.parameter is not old:
            replacements[old] = Replacement(name, slot.parameter)
    _watch_every_optimizer()
    for *_, slot, shape, state in held:
        _spread_state(state, slot.parameter, shape)


def _places_in(model: nn.Module) -> WeakIdKeyDictionary:
    places = WeakIdKeyDictionary()
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            places[parameter] = f"{path}.{name}".lstrip("."), Slot(module, name), parameter.shape
    return places


def _spread_state(state: dict[str, Any], new: nn.Parameter, shape: torch.Size) -> None:
    """Some optimizers, such as Adagrad, have state before their first step."""
    for key, whole in state.items():
        if type(whole) is torch.Tensor and whole.shape == shape and not is_rank_local(new):
            ranks = Ranks() if owner_of(new) is None else expert_parallel_group()
            state[key] = torch.empty_like(new, dtype=torch.promote_types(whole.dtype, new.dtype))
            fill_from_main(state[key], whole if ranks.rank == 0 else None, owner_of(new), ranks)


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


class _OutsideTensorError(KeyError, ValueError):
    """Callers have met it as either."""

    __str__ = ValueError.__str__


def require_own_parameters(optimizer: Optimizer, models: Sequence[nn.Module]) -> None:
    """For an optimizer that is prepared together with its model."""
    _require_current(optimizer)
    known = {parameter for model in models for parameter in model.parameters()}
    if outside := [parameter for parameter in parameters_of(optimizer) if parameter not in known]:
        raise _OutsideTensorError(
            f"The optimizer holds {len(outside)} tensors that are not parameters of the model, so their gradients "
            "would not be averaged over ranks. Register them on the model, or, if each rank is to train its own, "
            "call `prepare(model)` first and `prepare(optimizer)` after it."
        )


def adapt_optimizer(optimizer: Optimizer, models: Sequence[nn.Module], scaler: Any) -> None:
    """Check an optimizer against the sharded models, and let it step over tensors of different kinds."""
    _require_current(optimizer)
    known = {parameter: (name, model) for model in models for name, parameter in model.named_parameters()}
    own = [parameter for parameter in parameters_of(optimizer) if parameter in known]
    for parameter in own:
        name, model = known[parameter]
        if parameter.requires_grad and hasattr(model, SHARDED_BY_PREPARE) and not _is_accounted_for(parameter):
            raise ValueError(
                f"`{name}` was added after the model was sharded, so its gradients would not be averaged over ranks. "
                "Add it to the model before the first `prepare`."
            )
    _StepByKind(getattr(optimizer, "optimizer", optimizer))
    if scaler is not None and "_unscale_grads_" not in vars(scaler):
        scaler._unscale_grads_ = functools.partial(_unscale_by_kind, scaler._unscale_grads_)


def require_prepared_model(optimizer: Optimizer, models: Sequence[nn.Module]) -> None:
    """For an optimizer that is prepared after its model. It may hold other tensors too, which are each rank's own."""
    if not models:
        raise ValueError("Under FSDP2 the model comes first. Pass it to `prepare` with the optimizer, or before it.")
    _require_current(optimizer)
    known = {parameter for model in models for parameter in model.parameters()}
    outside = [parameter for parameter in parameters_of(optimizer) if parameter not in known]
    if outside and len(outside) == len(parameters_of(optimizer)):
        raise ValueError("This optimizer shares no parameter with a prepared model. Build it from the model's.")
    if outside and not any(kernel_wrappers(model) or has_rank_local(model) for model in models):
        announce(
            f"The optimizer holds {len(outside)} tensors that are not parameters of a prepared model. Each rank "
            "trains its own, and their gradients are not averaged. Register them on the model if they should be."
        )


def _is_accounted_for(parameter: nn.Parameter) -> bool:
    is_spread = isinstance(parameter, DTensor) or owner_of(parameter) is not None
    return is_spread or is_replica(parameter) or is_rank_local(parameter)


def has_mixed_kinds(parameters: Iterable[torch.Tensor]) -> bool:
    return len(_by_kind(parameters)) > 1


def _by_kind(parameters: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Fused and foreach kernels cannot mix meshes, or plain tensors with sharded ones."""
    by_mesh = defaultdict(list)
    for parameter in parameters:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    return list(by_mesh.values())


def _unscale_by_kind(unscale: Callable[..., Any], optimizer: Optimizer, *args: Any) -> dict[torch.device, torch.Tensor]:
    overflows: dict[torch.device, torch.Tensor] = {}
    for parameters in _by_kind(parameters_of(optimizer)):
        for device, overflow in unscale(SimpleNamespace(param_groups=[{"params": parameters}]), *args).items():
            overflows[device] = overflows.get(device, overflow).maximum(overflow)
    return overflows


class _StepByKind:
    """Splits parameter groups by kind for the length of a step. Schedulers and checkpoints see the user's own."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._groups: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []
        optimizer.register_step_pre_hook(self._split)
        optimizer.register_step_post_hook(self._join)
        zero_grad = optimizer.zero_grad

        @functools.wraps(zero_grad)
        def one_by_one(*args: Any, **kwargs: Any) -> None:
            """Else torch zeroes the gradients of all groups with one foreach kernel."""
            defaults = optimizer.defaults
            if has_mixed_kinds(parameters_of(optimizer)):
                optimizer.defaults = defaults | {"foreach": False, "fused": False}
            try:
                zero_grad(*args, **kwargs)
            finally:
                optimizer.defaults = defaults

        vars(optimizer)["zero_grad"] = one_by_one

    def _split(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._join(optimizer, args, kwargs)  # in case the last step raised
        if any(has_mixed_kinds(group["params"]) for group in optimizer.param_groups):
            for group in optimizer.param_groups:
                self._groups.append((group, [{**group, "params": part} for part in _by_kind(group["params"])]))
            optimizer.param_groups = [part for _, parts in self._groups for part in parts]

    def _join(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._groups:
            for group, parts in self._groups:
                for part in parts[:1]:  # some optimizers keep counters in the group
                    group.update(part, params=group["params"])
            optimizer.param_groups, self._groups = [group for group, _ in self._groups], []
