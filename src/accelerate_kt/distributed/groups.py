"""Process groups: agreeing with the other ranks of a job, and the expert-parallel group on the host."""

import functools
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch.distributed.device_mesh import DeviceMesh

from accelerate_kt.config.choice import wants_watchdog
from accelerate_kt.patching.patch import activate

T = TypeVar("T")
LONG_TIMEOUT = timedelta(days=1)
MESH_NAMES = ("kt_experts",)  # of the mesh over which experts are sharded


def new_gloo_group() -> "dist.ProcessGroup":
    """Make a gloo group of all ranks. Under the watchdog it waits a day for a slow one. Collective."""
    activate("torch.gloo")
    return dist.new_group(backend="gloo", timeout=group_timeout(wants_watchdog()))


def group_timeout(has_watchdog: bool) -> timedelta:
    """Return the timeout of our own groups. Without the watchdog it is the job's, or gloo's default if longer."""
    if has_watchdog:
        return LONG_TIMEOUT
    return max(dist.constants.default_pg_timeout, job_timeout(PartialState._shared_state.get("device")) or timedelta())


def job_timeout(device: torch.device | None) -> timedelta | None:
    """Return the timeout of the job's own process group, or None if torch cannot tell it for this device."""
    if device is None or device.type not in ("cpu", "cuda") or (world := dist.group.WORLD) is None:
        return None
    return world._get_backend(device).options._timeout


class Ranks:
    """Collectives on Python objects, over the job's process group or a gloo `group`. They also work in one process."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = group
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    @property
    def device(self) -> torch.device:
        """The device on which a tensor must be for this group's collectives."""
        return torch.device("cpu") if self.group is not None else PartialState().device

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values: list[T] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, group=self.group)
        return box[0]

    @contextmanager
    def failing_together(self, alike: bool = False) -> Iterator[None]:
        """Raise on every rank if the block, which must hold no collective, raises on any.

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

    def require_same(self, value: object, what: str) -> None:
        """Raise on every rank unless all pass an equal value."""
        first, *others = self.all_gather(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise RuntimeError(
                    f"Ranks disagree on {what}: rank 0 has {reprlib.repr(first)}, but rank {rank} has "
                    f"{reprlib.repr(other)}. Pass the same on every rank, in the same order."
                )


class ExpertParallelGroup(Ranks):
    """The ranks between which experts are sharded, with a gloo group and a CPU mesh of their own."""

    group: dist.ProcessGroup

    def __init__(self) -> None:
        # A group of its own: the default one may be NCCL, and FSDP2 uses it while tokens travel.
        super().__init__(new_gloo_group())
        # Named, because unnamed meshes over the same ranks compare equal, and this must never pass for FSDP2's.
        self.mesh = DeviceMesh.from_group(self.group, "cpu", mesh_dim_names=MESH_NAMES)

    def parts(self, total: int) -> list[range]:
        """Return each rank's part of `range(total)`, as `Shard(0)` cuts it. The last ranks may get less, or nothing."""
        step = -(-total // self.size)
        return [range(min(rank * step, total), min((rank + 1) * step, total)) for rank in range(self.size)]


def expert_parallel_group() -> ExpertParallelGroup:
    """Return the job's one expert-parallel group. Collective on its first call."""
    return _group_for(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _group_for(world: dist.ProcessGroup) -> ExpertParallelGroup:
    return ExpertParallelGroup()
