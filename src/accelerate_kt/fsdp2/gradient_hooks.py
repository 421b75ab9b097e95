"""Keeping the gradient hooks of parameters that sharding replaces."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.units import managed_parameters
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.utils.module_names import plain_name

Hooks = Mapping[int, Callable[[Tensor], Tensor | None]]  # torch's own table, from which a handle removes its hook


@contextmanager
def keeping_gradient_hooks(model: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Around sharding. Afterwards a hook from `register_hook` still gets a whole, plain gradient. Collective."""
    slots = {
        f"{path}.{name}".lstrip("."): Slot(module, name)
        for path, module in model.named_modules()
        for name, _ in module.named_parameters(recurse=False)
    }
    # Every rank must help to gather a gradient, even if only one has a hook on it.
    hooked = set().union(*ranks.all_gather({name for name, slot in slots.items() if slot.parameter._backward_hooks}))
    before = {name: slot.parameter for name, slot in slots.items() if name in hooked or _late_hooks(slot.parameter)}
    tables = {name: (old._backward_hooks or {}, bool(_late_hooks(old))) for name, old in before.items()}
    yield
    with ranks.failing_together():
        replaced = {slots[name].parameter: name for name, old in before.items() if slots[name].parameter is not old}
        for parameter, name in replaced.items():
            hooks, has_late_hooks = tables[name]
            if has_late_hooks:
                raise ValueError(
                    f"`{plain_name(name)}` has a hook from `register_post_accumulate_grad_hook`, but `prepare` "
                    "replaces that parameter by a shard. Register the hook after `prepare`, or use `register_hook`."
                )
            if parameter.requires_grad:
                parameter.register_hook(functools.partial(_on_whole_gradient, hooks))


def _late_hooks(parameter: Tensor) -> Any:
    return parameter._post_accumulate_grad_hooks


def _on_whole_gradient(hooks: Hooks, grad: Tensor) -> Tensor:
    whole = grad.full_tensor() if isinstance(grad, DTensor) else grad
    for hook in list(hooks.values()):
        whole = whole if (changed := hook(whole)) is None else changed
    if not isinstance(grad, DTensor):
        return whole
    return distribute_tensor(whole, grad.device_mesh, grad.placements, src_data_rank=None)


def pass_hooks_to_gathered(root: nn.Module) -> None:
    """FSDP2 computes gradients for gathered copies, so it never calls a hook on the parameter itself.

    With this a hook gets its rank's own gradient, before the average, as under DDP.
    """
    root.register_forward_hook(functools.partial(_share_hooks, list(managed_parameters(root))))


@torch.compiler.disable
def _share_hooks(managed: list[Any], *_: Any) -> None:
    for each in managed:
        # The copy is made when its module first runs.
        if (hooks := each.sharded_param._backward_hooks) and each.all_gather_outputs:
            gathered = each.unsharded_param
            if gathered._backward_hooks is not hooks:
                gathered._backward_hooks = hooks
