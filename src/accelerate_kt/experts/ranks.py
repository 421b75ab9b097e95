"""The ranks that share a model's experts, and their process group on the host."""

import functools

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from accelerate_kt.ranks import Ranks, patient_group

MESH_NAMES = ("kt_experts",)


class HostRanks(Ranks):
    group: dist.ProcessGroup

    def __init__(self) -> None:
        # A group of its own: the default one may be NCCL, and FSDP2 uses it while tokens travel.
        super().__init__(patient_group())
        # Named, because unnamed meshes over the same ranks compare equal, and this must never pass for FSDP2's.
        self.mesh = DeviceMesh.from_group(self.group, "cpu", mesh_dim_names=MESH_NAMES)

    def parts(self, total: int) -> list[range]:
        """Each rank's part of `range(total)`, as `Shard(0)` cuts it. The last ranks may get less, or nothing."""
        step = -(-total // self.size)
        return [range(min(rank * step, total), min((rank + 1) * step, total)) for rank in range(self.size)]


def host_ranks() -> HostRanks:
    """Collective on its first call."""
    return _host_ranks_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _host_ranks_of(world: dist.ProcessGroup) -> HostRanks:
    return HostRanks()
