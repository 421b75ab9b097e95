"""Making `weight.data = values` work on experts that are split between ranks, as PEFT's safe merge needs."""

import functools
import sys
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from accelerate_kt.experts.ranks import MESH_NAMES
from accelerate_kt.patching.patch import apply, patches_in, rebuild


@functools.cache
def patch_data_assignment() -> None:
    apply(patches_in(sys.modules[__name__]), aliases_in=DTensor.__module__)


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
