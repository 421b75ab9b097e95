"""Waiting for other ranks without torch's time limits. The watch ends a wait that cannot succeed."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from accelerate_kt.distributed.groups import LONG_TIMEOUT, Ranks, new_gloo_group


def gate() -> Ranks:
    """Where ranks meet before a forward pass. A group of its own, so that nothing else can pair up with that."""
    return _gate_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _gate_of(world: "dist.ProcessGroup") -> Ranks:
    return Ranks(new_gloo_group())


@contextmanager
def without_timeout(device: torch.device) -> Iterator[None]:
    """Lift the limit of the job's own group, which torch can do for gloo and NCCL."""
    if device.type not in ("cpu", "cuda") or not dist.is_initialized():
        yield
        return
    world: Any = dist.group.WORLD
    limit = world._get_backend(device).options._timeout
    dist.distributed_c10d._set_pg_timeout(max(limit, LONG_TIMEOUT))
    try:
        yield
    finally:
        dist.distributed_c10d._set_pg_timeout(limit)
