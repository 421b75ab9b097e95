"""Raises an error, rather than hanging, when rank 0 comes to a collective alone."""

import time
from datetime import timedelta

import torch.distributed as dist

from accelerate_kt.config.choice import wants_watchdog
from accelerate_kt.distributed.groups import group_timeout
from accelerate_kt.watchdog.rank import current_watchdog

TIMEOUT = timedelta(seconds=60)
_calls = 0


def require_all_ranks(action: str) -> None:
    """Raise on rank 0 unless every rank makes this call too, before it goes on to `action`.

    The ranks meet in the job's store, so this needs no process group, and a timeout breaks none.
    """
    global _calls
    store = dist.distributed_c10d._get_default_store()
    keys = [f"accelerate_kt/store_barrier/{_calls}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], "")
    if dist.get_rank() == 0:
        _wait_for(store, keys, action)
        for key in keys:
            store.delete_key(key)
    _calls += 1


def _wait_for(store: dist.Store, keys: list[str], action: str) -> None:
    """Poll for the keys. Under the watchdog, time counts only while the other ranks are stuck, so they may be slow."""
    watchdog, start = current_watchdog(), time.monotonic()
    limit = (TIMEOUT if wants_watchdog() else group_timeout(False)).total_seconds()
    limit = min(limit, watchdog.timeout) if watchdog else limit
    while not store.check(keys):
        waited = time.monotonic() - start
        time.sleep(min(0.001 + waited / 20, 0.5))  # the store's own `wait` logs a warning whenever it gives up
        stuck = ""
        if waited < limit or (watchdog and not (stuck := watchdog.stuck_ranks(limit))):
            continue
        if absent := [str(rank) for rank, key in enumerate(keys) if not store.check([key])]:
            raise RuntimeError(
                f"Rank 0 began to {action}, but after {limit:g} s rank {', '.join(absent)} had not. The model is "
                "split between ranks, so make the call on all of them, outside any `if is_main_process`, and after "
                f"the same forward passes. Only rank 0 writes the result.{stuck}"
            )
