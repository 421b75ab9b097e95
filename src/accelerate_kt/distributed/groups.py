"""Agreeing with the other ranks of a job.

The ranks that share a model's experts, and their process group on the host.
"""

import functools
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch.distributed.device_mesh import DeviceMesh

from accelerate_kt.patching.patch import activate

T = TypeVar("T")
LONG_TIMEOUT = timedelta(days=1)


def new_gloo_group() -> "dist.ProcessGroup":
    """A new gloo group of all ranks, which waits for a slow one. Collective."""
    activate("torch.gloo")
    return dist.new_group(backend="gloo", timeout=LONG_TIMEOUT)


class Ranks:
    """All ranks, over the job's own process group or a gloo `group`. Without either, this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = group
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    @property
    def device(self) -> torch.device:
        """Where a tensor must be to travel."""
        return torch.device("cpu") if self.group is not None else PartialState().device

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, group=self.group)
        return box[0]

    @contextmanager
    def failing_together(self, alike: bool = False) -> Iterator[None]:
        """An error in the block, which must hold no collective, is raised on every rank.

        The others raise a `RuntimeError` that names the rank. With `alike` and a process group, so does that rank.
        """
        cause = None
        try:
            yield
        except Exception as error:
            cause = error
        failures = self.all_gather(None if cause is None else f"{type(cause).__name__}: {cause}")
        if cause is not None and not (alike and dist.is_initialized()):
            raise cause
        for rank, failure in enumerate(failures):
            if failure:
                raise RuntimeError(f"Rank {rank} failed with {failure}") from cause

    def require_same(self, value: Any, what: str) -> None:
        first, *others = self.all_gather(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise RuntimeError(
                    f"Ranks disagree on {what}: rank 0 has {reprlib.repr(first)}, but rank {rank} has "
                    f"{reprlib.repr(other)}. Pass the same on every rank, in the same order."
                )


MESH_NAMES = ("kt_experts",)


class ExpertParallelGroup(Ranks):
    group: dist.ProcessGroup

    def __init__(self) -> None:
        # A group of its own: the default one may be NCCL, and FSDP2 uses it while tokens travel.
        super().__init__(new_gloo_group())
        # Named, because unnamed meshes over the same ranks compare equal, and this must never pass for FSDP2's.
        self.mesh = DeviceMesh.from_group(self.group, "cpu", mesh_dim_names=MESH_NAMES)

    def parts(self, total: int) -> list[range]:
        """Each rank's part of `range(total)`, as `Shard(0)` cuts it. The last ranks may get less, or nothing."""
        step = -(-total // self.size)
        return [range(min(rank * step, total), min((rank + 1) * step, total)) for rank in range(self.size)]


def expert_parallel_group() -> ExpertParallelGroup:
    """Collective on its first call."""
    return _host_ranks_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _host_ranks_of(world: dist.ProcessGroup) -> ExpertParallelGroup:
    return ExpertParallelGroup()
