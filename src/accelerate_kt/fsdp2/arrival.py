"""Failing, rather than hanging, when rank 0 comes to a collective alone."""

from datetime import timedelta

import torch.distributed as dist

TIMEOUT = timedelta(seconds=60)
_arrivals = 0


def require_all_ranks(action: str) -> None:
    """Goes through the job's store, so it needs no process group and a timeout breaks none."""
    global _arrivals
    store = dist.distributed_c10d._get_default_store()
    keys = [f"accelerate_kt/arrival/{_arrivals}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], "")
    if dist.get_rank() == 0:
        try:
            store.wait(keys, TIMEOUT)
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank 0 began to {action}, but after {TIMEOUT.seconds} s the other ranks had not. The model is "
                "split between ranks, so make the call on all of them, outside any `if is_main_process`. "
                "Only rank 0 writes the result."
            ) from error
        for key in keys:
            store.delete_key(key)
    _arrivals += 1
