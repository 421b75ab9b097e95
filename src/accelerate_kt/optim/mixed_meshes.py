"""Optimizer steps and loss scaling over parameters that lie on several meshes, or on none.

torch's fused and foreach kernels cannot mix meshes, or plain tensors with DTensors, so each mesh gets its own call.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from accelerate_kt.optim.parameters import parameters_of
from accelerate_kt.patches.instances import OPTIMIZER_ZERO_GRAD, UNSCALE_GRADS
from accelerate_kt.patching.patch import Original
from accelerate_kt.utils.overriding import overridden

ParamGroup = dict[str, Any]


def has_mixed_meshes(parameters: Iterable[Tensor]) -> bool:
    """Return whether the parameters lie on several meshes. Plain tensors count as one more."""
    return len(_by_mesh(parameters)) > 1


def allow_mixed_meshes(optimizer: Optimizer, scaler: GradScaler | None) -> None:
    """Make `step`, `zero_grad` and unscaling work whichever meshes the optimizer's parameters lie on."""
    splitter = _GroupSplitter()
    optimizer.register_step_pre_hook(splitter.split)
    optimizer.register_step_post_hook(splitter.join)
    zero_grad = functools.partial(_zero_one_by_one, optimizer, optimizer.zero_grad)
    OPTIMIZER_ZERO_GRAD.install(optimizer, functools.wraps(optimizer.zero_grad)(zero_grad))
    if scaler is not None and UNSCALE_GRADS.name not in vars(scaler):
        UNSCALE_GRADS.install(scaler, functools.partial(_unscale_by_mesh, scaler._unscale_grads_))


def _by_mesh(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    by_mesh = defaultdict(list)
    for parameter in parameters:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    return list(by_mesh.values())


class _GroupSplitter:
    """Splits parameter groups by mesh for the length of a step. Schedulers and checkpoints see the user's groups."""

    def __init__(self) -> None:
        self._groups: list[tuple[ParamGroup, list[ParamGroup]]] = []  # each of the user's, with its parts

    def split(self, optimizer: Optimizer, *_: object) -> None:
        self.join(optimizer)  # in case the last step raised
        if any(has_mixed_meshes(group["params"]) for group in optimizer.param_groups):
            for group in optimizer.param_groups:
                self._groups.append((group, [{**group, "params": part} for part in _by_mesh(group["params"])]))
            optimizer.param_groups = [part for _, parts in self._groups for part in parts]

    def join(self, optimizer: Optimizer, *_: object) -> None:
        if self._groups:
            for group, parts in self._groups:
                if parts:  # some optimizers keep counters in the group
                    group.update(parts[0], params=group["params"])
            optimizer.param_groups, self._groups = [group for group, _ in self._groups], []


def _zero_one_by_one(optimizer: Optimizer, zero_grad: Original, *args: Any, **kwargs: Any) -> None:
    unbatched = {"foreach": False, "fused": False} if has_mixed_meshes(parameters_of(optimizer)) else {}
    with overridden(optimizer, defaults=optimizer.defaults | unbatched):
        zero_grad(*args, **kwargs)


def _unscale_by_mesh(unscale: Original, optimizer: Optimizer, *args: Any) -> dict[torch.device, Tensor]:
    """Unscale the gradients, and return each device's overflow flag."""
    found_inf: dict[torch.device, Tensor] = {}
    for parameters in _by_mesh(parameters_of(optimizer)):
        for device, flag in unscale(SimpleNamespace(param_groups=[{"params": parameters}]), *args).items():
            found_inf[device] = found_inf.get(device, flag).maximum(flag)
    return found_inf
