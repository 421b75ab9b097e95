"""Patches for DTensor, for scripts that read or assign a sharded parameter without calling its module.

TRL takes the output head's `weight.full_tensor()`. torch assumes that all ranks then compute the same gradient, and
keeps a slice of each rank's own. But data-parallel ranks see different batches, so their gradients must be averaged.
PEFT's safe merge assigns to `weight.data` of experts that are split between ranks.
"""

import functools
from collections.abc import Sequence
from types import GetSetDescriptorType
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from accelerate_kt.distributed.groups import MESH_NAMES
from accelerate_kt.fsdp2.ddp_compat import is_data_parallel
from accelerate_kt.patches.instances import DTENSOR_OP_HANDLERS
from accelerate_kt.patching.patch import Original, apply_module, around, rebuild

Placements = Sequence[Placement] | None
_WHY = "The gradient of a gathered parameter would be one rank's own, and not the average over ranks."
_PRODUCTS = ("mm", "addmm", "bmm", "mv", "linear", "matmul", "embedding")  # AdamW and its like use none of these


@functools.cache
def apply_patches() -> None:
    apply_module(__name__, aliases_in=DTensor.__module__)
    handlers = {getattr(torch.ops.aten, name).default: _explain_mixed_operands for name in _PRODUCTS}
    DTENSOR_OP_HANDLERS.install(DTensor._op_dispatcher, handlers | DTensor._op_dispatcher._custom_op_handlers)


def _needs_averaging(tensor: DTensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled() and is_data_parallel(tensor)


@around(DTensor, "full_tensor", why=_WHY, until="Never.")
def full_tensor(original: Original, self: DTensor, *, grad_placements: Placements = None) -> Tensor:
    if grad_placements is None and _needs_averaging(self):
        grad_placements = [Partial("avg")] * self.device_mesh.ndim
        if any(each.is_partial() for each in self.placements):  # torch cannot turn a pending average into a pending sum
            self = self.redistribute(placements=[Replicate()] * self.device_mesh.ndim)
    return original(self, grad_placements=grad_placements)


@around(DTensor, "to_local", why=_WHY, until="Never.")
def to_local(original: Original, self: DTensor, *, grad_placements: Placements = None) -> Tensor:
    """Average the gradient of a parameter that was gathered with `redistribute`."""
    is_gathered = not self.is_leaf and all(each.is_replicate() for each in self.placements)
    if grad_placements is None and is_gathered and _needs_averaging(self):
        return self.full_tensor()
    return original(self, grad_placements=grad_placements)


def _explain_mixed_operands(op: Original, args: tuple[object, ...], kwargs: dict[str, object]) -> Tensor:
    """Run a product as torch would, with a better error if it mixes a plain tensor and a sharded weight.

    The weight is not gathered for the caller. That would hide a collective in code that, as under DDP, may run on one
    rank only, where it would hang or be paired with one of FSDP2's.
    """
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    del handlers[op]  # torch's own path has no other entry point
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error) or not any(map(is_data_parallel, args)):
            raise
        raise RuntimeError(
            f"{op} got a plain tensor and a weight that is sharded between ranks. A weight is whole only while its own "
            "module runs. Call the module, or use `weight.full_tensor()` on every rank: its gradient is averaged."
        ) from error
    finally:
        handlers[op] = _explain_mixed_operands


def _assign(stock: GetSetDescriptorType, target: DTensor, values: Tensor) -> None:
    """Set `target.data`, and for split experts the local tensor too."""
    if target.device_mesh.mesh_dim_names == MESH_NAMES:
        if not (isinstance(values, DTensor) and values.device_mesh == target.device_mesh):
            raise TypeError(
                "These experts are split between ranks, so `.data` must be set to a DTensor on their `device_mesh`. "
                "Make one with `distribute_tensor`, or change them before `prepare`."
            )
        shard = cast(DTensor, values.detach())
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
