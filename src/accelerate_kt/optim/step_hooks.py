"""Takes some parameters out of an optimizer's own step, so that they can be stepped in another way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accelerate_kt.optim.parameters import parameters_of

Position = tuple[int, int]  # a parameter's group, and its index in that group
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def step_apart(optimizer: Optimizer, takes: Callable[[Tensor], bool], step: Callable[[Tensor, Position], None]) -> None:
    """Hide from `optimizer.step` the gradient of each parameter that it `takes`, and call `step` for those after it."""
    hidden: dict[Tensor, Tensor] = {}
    is_stepping = False  # `step` may run the optimizer's own code, and with it these hooks

    def hide(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if is_stepping or not (taken := list(filter(takes, parameters_of(optimizer)))):
            return None
        if closure := kwargs.get("closure", args[1] if len(args) > 1 else None):  # which computes the gradients
            with torch.enable_grad():
                loss = closure()
            args, kwargs = (optimizer,), {"closure": lambda: loss}
        for parameter in taken:
            if parameter.grad is not None:
                hidden[parameter], parameter.grad = parameter.grad, None
        return args, kwargs

    @torch.no_grad()
    def restore_and_step(optimizer: Optimizer, *_: object) -> None:
        nonlocal is_stepping
        if not hidden:
            return
        for parameter, grad in hidden.items():
            parameter.grad = grad
        groups = [group["params"] for group in optimizer.param_groups]
        work = [(p, (g, i)) for g, parameters in enumerate(groups) for i, p in enumerate(parameters) if p in hidden]
        hidden.clear()
        is_stepping = True
        try:
            for parameter, position in work:
                step(parameter, position)
        finally:
            is_stepping = False

    optimizer.register_step_pre_hook(hide)
    optimizer.register_step_post_hook(restore_and_step)
