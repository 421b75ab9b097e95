"""Averaging the gradient of a sharded parameter that is read without calling its module.

TRL takes the output head's `weight.full_tensor()`. torch assumes that all ranks then compute the same gradient, and
keeps a slice of each rank's own. But data-parallel ranks see different batches, so their gradients must be averaged.
"""

import functools
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from accelerate_kt.patching.patch import apply, around, patches_in

Original = Callable[..., Tensor]
Placements = Sequence[Placement] | None
_WHY = "The gradient of a gathered parameter would be one rank's own, and not the average over ranks."
_data_parallel_meshes: set[DeviceMesh] = set()


def average_direct_reads(model: nn.Module) -> None:
    """Call it once the model is sharded, and only if all its meshes are data-parallel."""
    _data_parallel_meshes.update(p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    _patch()


@functools.cache
def _patch() -> None:
    apply(patches_in(sys.modules[__name__]), aliases_in=DTensor.__module__)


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
