"""Failing, rather than hanging, when rank 0 comes to a collective alone."""

import time
from datetime import timedelta

import torch.distributed as dist

from accelerate_kt.watchdog.rank import current_watchdog

TIMEOUT = timedelta(seconds=60)
_arrivals = 0


def require_all_ranks(action: str) -> None:
    """Goes through the job's store, so it needs no process group and a timeout breaks none."""
    global _arrivals
    store = dist.distributed_c10d._get_default_store()
    keys = [f"accelerate_kt/arrival/{_arrivals}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], "")
    if dist.get_rank() == 0:
        _wait_for(store, keys, action)
        for key in keys:
            store.delete_key(key)
    _arrivals += 1


def _wait_for(store: dist.Store, keys: list[str], action: str) -> None:
    """In a KT job, the time counts only once the other ranks are stuck elsewhere, so they may be slow."""
    watch, start = current_watchdog(), time.monotonic()
    limit = TIMEOUT.total_seconds() if watch is None else min(TIMEOUT.total_seconds(), watch.timeout)
    while not store.check(keys):
        waited = time.monotonic() - start
        time.sleep(min(0.001 + waited / 20, 0.5))  # the store's own `wait` logs a warning whenever it gives up
        if waited < limit:
            continue
        others = watch.others_stuck(limit) if watch else ""
        if (others or not watch) and (absent := [str(rank) for rank, key in enumerate(keys) if not store.check([key])]):
            raise RuntimeError(
                f"Rank 0 began to {action}, but after {limit:g} s rank {', '.join(absent)} had not. The model is "
                "split between ranks, so make the call on all of them, outside any `if is_main_process`, and after "
                f"the same forward passes. Only rank 0 writes the result.{others}"
            )
