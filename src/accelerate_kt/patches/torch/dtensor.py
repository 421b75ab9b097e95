"""Averaging the gradient of a sharded parameter that is read without calling its module.

TRL takes the output head's `weight.full_tensor()`. torch assumes that all ranks then compute the same gradient, and
keeps a slice of each rank's own. But data-parallel ranks see different batches, so their gradients must be averaged.

Making `weight.data = values` work on experts that are split between ranks, as PEFT's safe merge needs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from accelerate_kt.distributed.groups import MESH_NAMES
from accelerate_kt.patching.patch import apply_module, around, rebuild

Original = Callable[..., Tensor]
Placements = Sequence[Placement] | None
_WHY = "The gradient of a gathered parameter would be one rank's own, and not the average over ranks."
_data_parallel_meshes: set[DeviceMesh] = set()


def average_direct_reads(model: nn.Module) -> None:
    """Call it once the model is sharded, and only if all its meshes are data-parallel."""
    _data_parallel_meshes.update(p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    apply_patches()


@functools.cache
def apply_patches() -> None:
    apply_module(__name__, aliases_in=DTensor.__module__)


def _needs_averaging(tensor: DTensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled() and tensor.device_mesh in _data_parallel_meshes


@around(DTensor, "full_tensor", why=_WHY, until="Never.")
def full_tensor(original: Original, self: DTensor, *, grad_placements: Placements = None) -> Tensor:
    if grad_placements is None and _needs_averaging(self):
        grad_placements = [Partial("avg")] * self.device_mesh.ndim
        if any(how.is_partial() for how in self.placements):  # torch cannot turn a pending average into a pending sum
            self = self.redistribute(placements=[Replicate()] * self.device_mesh.ndim)
    return original(self, grad_placements=grad_placements)


@around(DTensor, "to_local", why=_WHY, until="Never.")
def to_local(original: Original, self: DTensor, *, grad_placements: Placements = None) -> Tensor:
    """After `redistribute`, which is the other way to gather."""
    is_gathered = not self.is_leaf and all(how.is_replicate() for how in self.placements)
    if grad_placements is None and is_gathered and _needs_averaging(self):
        return self.full_tensor()
    return original(self, grad_placements=grad_placements)


def _assign(stock: Any, target: DTensor, values: Tensor) -> None:
    if target.device_mesh.mesh_dim_names == MESH_NAMES:
        if not (isinstance(values, DTensor) and values.device_mesh == target.device_mesh):
            raise TypeError(
                "These experts are split between ranks, so `.data` must be set to a DTensor on their `device_mesh`. "
                "Make one with `distribute_tensor`, or change them before `prepare`."
            )
        shard: Any = values.detach()
        values = shard = shard if shard.placements == target.placements else shard.redistribute(None, target.placements)
        target._local_tensor, target._spec = shard._local_tensor, shard._spec
    stock.__set__(target, values)


data = rebuild(
    DTensor,
    "data",
    lambda stock: property(stock.__get__, functools.partial(_assign, stock)),
    why="Assigning to a DTensor's `.data` leaves its local tensor as it was, so the new values are silently lost.",
    until="torch replaces the local tensor.",
)
