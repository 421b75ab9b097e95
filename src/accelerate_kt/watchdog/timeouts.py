"""Lifts torch's collective timeouts where ranks may wait long for a slow one. The watchdog ends a hopeless wait."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from accelerate_kt.distributed.groups import LONG_TIMEOUT, Ranks, new_gloo_group


def barrier_ranks() -> Ranks:
    """Return the ranks that meet before a forward pass, in a gloo group in which no other collective can pair up."""
    return _barrier_ranks_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _barrier_ranks_of(world: "dist.ProcessGroup") -> Ranks:
    return Ranks(new_gloo_group())


def set_barrier_timeout(is_long: bool) -> None:
    """Give that group the long timeout, or torch's default."""
    timeout = LONG_TIMEOUT if is_long else dist.constants.default_pg_timeout
    dist.distributed_c10d._set_pg_timeout(timeout, barrier_ranks().group)


@contextmanager
def without_timeout(device: torch.device) -> Iterator[None]:
    """Lift the timeout of the job's default process group, which torch can do for gloo and NCCL."""
    if device.type not in ("cpu", "cuda") or (world := dist.group.WORLD) is None:
        yield
        return
    timeout = world._get_backend(device).options._timeout
    dist.distributed_c10d._set_pg_timeout(max(timeout, LONG_TIMEOUT))
    try:
        yield
    finally:
        dist.distributed_c10d._set_pg_timeout(timeout)
