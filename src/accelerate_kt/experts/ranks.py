"""The ranks that share a model's experts, and their process group on the host."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


class HostRanks:
    def __init__(self) -> None:
        # A group of its own: the default one may be NCCL, and FSDP2 uses it while tokens travel.
        self.group = dist.new_group(backend="gloo")
        # Named, because unnamed meshes over the same ranks compare equal, and this must never pass for FSDP2's.
        self.mesh = DeviceMesh.from_group(self.group, "cpu", mesh_dim_names=("kt_experts",))
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def parts(self, total: int) -> list[range]:
        """Each rank's part of `range(total)`, as `Shard(0)` cuts it. The last ranks may get less, or nothing."""
        step = -(-total // self.size)
        return [range(min(rank * step, total), min((rank + 1) * step, total)) for rank in range(self.size)]

    def share(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block, which must hold no collective, is raised on every rank."""
        try:
            yield
        except Exception as error:
            self.share(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.share("")):
            if failure:
                raise RuntimeError(f"Rank {rank} failed with {failure}")


def host_ranks() -> HostRanks:
    """Collective on its first call."""
    return _host_ranks_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _host_ranks_of(world: dist.ProcessGroup) -> HostRanks:
    return HostRanks()
