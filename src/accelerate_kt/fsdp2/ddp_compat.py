"""Makes a sharded model behave as under DDP, because KT puts scripts on FSDP2 that were not written for it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.units import managed_parameters, root_unit
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.patches.instances import MODEL_ZERO_GRAD
from accelerate_kt.patching.checks import marker
from accelerate_kt.patching.patch import activate
from accelerate_kt.utils.module_names import plain_name

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam


Hooks = Mapping[int, Callable[[Tensor], Tensor | None]]  # torch's own table, from which a handle removes its hook
_data_parallel_meshes: set[DeviceMesh] = set()


def behave_as_under_ddp(model: nn.Module) -> None:
    """Make gradient hooks, `generate`, `zero_grad`, unused parameters and direct reads of weights work as under DDP.

    Call it once the model is sharded, and only if all its meshes are data-parallel.
    """
    root = root_unit(model)
    _data_parallel_meshes.update(p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    activate("torch.dtensor")
    root.register_forward_hook(functools.partial(_share_hooks, list(managed_parameters(root))))
    if hasattr(root, "generate"):
        register_fsdp_forward_method(root, "generate")
    # Otherwise ranks that skip different parameters of one size add up each other's gradients.
    if hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)
    shards = nn.ParameterList(model.parameters())
    for module in {model, marker(model, "_orig_mod", model)}:
        MODEL_ZERO_GRAD.install(module, shards.zero_grad)


def is_data_parallel(tensor: object) -> bool:
    """Return whether this is a DTensor on a prepared model's mesh, whose ranks see different batches."""
    return isinstance(tensor, DTensor) and tensor.device_mesh in _data_parallel_meshes


@torch.compiler.disable
def _share_hooks(managed: list["FSDPParam"], *_: object) -> None:
    """Give each gathered copy its shard's hooks, since FSDP2 computes gradients only for the copies.

    A hook then gets its rank's own gradient, before the average, as under DDP.
    """
    for each in managed:
        # The copy is made when its module first runs.
        if (hooks := each.sharded_param._backward_hooks) and each.all_gather_outputs:
            gathered = each.unsharded_param
            if gathered._backward_hooks is not hooks:
                gathered._backward_hooks = hooks


@contextmanager
def keeping_gradient_hooks(model: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Carry `register_hook` hooks over to the parameters that the block shards. Every rank must enter it.

    A hook still gets a whole, plain gradient.
    """
    slots = {
        f"{path}.{name}".lstrip("."): Slot(module, name)
        for path, module in model.named_modules()
        for name, _ in module.named_parameters(recurse=False)
    }
    # Every rank must help to gather a gradient, even if only one has a hook on it.
    hooked = set().union(*ranks.all_gather({name for name, slot in slots.items() if slot.parameter._backward_hooks}))
    post_accumulate = {name for name, slot in slots.items() if slot.parameter._post_accumulate_grad_hooks}
    before = {name: slot.parameter for name, slot in slots.items() if name in hooked or name in post_accumulate}
    hooks = {name: old._backward_hooks or {} for name, old in before.items()}
    yield
    with ranks.failing_together():
        replaced = {slots[name].parameter: name for name, old in before.items() if slots[name].parameter is not old}
        for parameter, name in replaced.items():
            if name in post_accumulate:
                raise ValueError(
                    f"`{plain_name(name)}` has a hook from `register_post_accumulate_grad_hook`, but `prepare` "
                    "replaces that parameter by a shard. Register the hook after `prepare`, or use `register_hook`."
                )
            if parameter.requires_grad:
                parameter.register_hook(functools.partial(_on_whole_gradient, hooks[name]))


def _on_whole_gradient(hooks: Hooks, grad: Tensor) -> Tensor:
    whole = grad.full_tensor() if isinstance(grad, DTensor) else grad
    for hook in list(hooks.values()):
        whole = whole if (changed := hook(whole)) is None else changed
    if not isinstance(grad, DTensor):
        return whole
    return distribute_tensor(whole, grad.device_mesh, grad.placements, src_data_rank=None)
