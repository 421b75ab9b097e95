"""Lifts torch's collective timeouts where ranks may wait long for a slow one. The watchdog ends a hopeless wait."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from accelerate_kt.distributed.groups import LONG_TIMEOUT, Ranks, group_timeout, job_timeout, new_gloo_group


def barrier_ranks() -> Ranks:
    """Return the ranks that meet before a forward pass, in a gloo group in which no other collective can pair up."""
    return _barrier_ranks_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _barrier_ranks_of(world: "dist.ProcessGroup") -> Ranks:
    return Ranks(new_gloo_group())


def set_barrier_timeout(has_watchdog: bool) -> None:
    """Give that group the timeout that suits a job with the watchdog, or one without."""
    dist.distributed_c10d._set_pg_timeout(group_timeout(has_watchdog), barrier_ranks().group)


@contextmanager
def without_timeout(device: torch.device) -> Iterator[None]:
    """Lift the timeout of the job's default process group, which torch can do for gloo and NCCL."""
    if (timeout := job_timeout(device)) is None:
        yield
        return
    dist.distributed_c10d._set_pg_timeout(max(timeout, LONG_TIMEOUT))
    try:
        yield
    finally:
        dist.distributed_c10d._set_pg_timeout(timeout)
