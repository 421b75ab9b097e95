"""Keeps gloo's worker threads from aborting a rank."""

import atexit
import functools
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from accelerate_kt.patching.patch import apply_module, rebuild


@functools.cache
def let_workers_finish_at_exit() -> None:
    """Make this rank pause for a moment as it exits, so that gloo's workers can finish.

    A worker frees a collective's tensors after it has woken the caller, and needs the GIL for that. If Python begins
    to end meanwhile, the rank aborts. torch can join a worker only by freeing its group, which meshes and models keep
    alive past `destroy_process_group`.
    """
    atexit.register(time.sleep, 0.25)


@functools.cache
def apply_patches() -> None:
    """Give every gloo group that is made from now on one worker thread.

    torch gives a group two, and both write the name of the last collective into one string without a lock. With the
    long name of a DTensor's gather that frees memory twice, and a rank aborts, once in very many collectives. Not
    every job gets this patch: a DDP hook that waits in a callback needs the second thread.
    """
    if dist.is_available() and dist.is_gloo_available():
        apply_module(__name__, aliases_in="torch.distributed.distributed_c10d")


def _with_one_worker(original: Callable[..., None]) -> Callable[..., None]:
    def init(self: Any, store: dist.Store, rank: int, size: int, *args: Any, **kwargs: Any) -> None:
        others = {name: kwargs.pop(name) for name in kwargs.keys() - {"timeout", "options"}}  # in newer releases
        (options,) = [*args, *kwargs.values()] or [dist.constants.default_pg_timeout]
        if isinstance(options, timedelta):
            timeout, options = options, self._Options()
            interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
            devices = [self.create_device(interface=name) for name in interfaces] or [self.create_default_device()]
            options._timeout, options._devices, options._threads = timeout, devices, 1
        for name, value in others.items():
            setattr(options, name, value)
        original(self, store, rank, size, options)

    return init


group_init = rebuild(
    "torch.distributed:ProcessGroupGloo",
    "__init__",
    _with_one_worker,
    why="A group's two worker threads race on one string, which now and then aborts a rank that gathers DTensors.",
    until="torch updates a gloo group's status under its lock.",
)
