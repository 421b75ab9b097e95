"""Reports backward passes, and the errors that end them, to the watchdog."""

import functools
from typing import Any

import torch

from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.watchdog.rank import current_watchdog


@functools.cache
def apply_patches() -> None:
    """Patch `torch.autograd.backward`, once the watchdog has a model to watch."""
    apply_module(__name__, aliases_in="torch.autograd", feature=Feature.WATCHDOG)


@around(
    torch.autograd,
    "backward",
    why="If a script catches an error from it on one rank, the other ranks wait, and must be told why.",
    until="Never.",
)
def backward(original: Original, *args: Any, **kwargs: Any) -> object:
    watchdog = current_watchdog()
    if watchdog is None or torch._C._current_graph_task_id() != -1:  # reentrant checkpointing nests it
        return original(*args, **kwargs)
    watchdog.report(phase="in the backward pass after forward pass")
    try:
        result = original(*args, **kwargs)
    except Exception as error:
        watchdog.end_pass(error)
        raise
    watchdog.end_pass(None)
    return result
