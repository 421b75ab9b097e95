"""Persistent workers. Starting them draws a seed, which a resumed job must not draw a second time."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from accelerate_kt.overriding import overridden

_STARTED = "_kt_workers_started"  # by the job that saved the checkpoint


def have_started(loader: Any) -> bool:
    return _persist(loader) and (vars(loader).get(_STARTED, False) or loader.base_dataloader._iterator is not None)


def restore(loader: Any, started: bool) -> None:
    vars(loader)[_STARTED] = started
    if _persist(loader) and not started:
        loader.base_dataloader._iterator = None


def starting(loader: Any, again: bool) -> AbstractContextManager[None]:
    """Around a pass's first batch. If workers start `again`, their seed comes from a copy of the generator."""
    if not (again and _persist(loader)):
        return nullcontext()
    original = loader.base_dataloader.generator or torch.default_generator
    return overridden(loader.base_dataloader, generator=original.clone_state())


def _persist(loader: Any) -> bool:
    """Not with torchdata, which starts and restores its workers by itself."""
    return hasattr(loader, "base_dataloader") and loader.persistent_workers and not loader.use_stateful_dataloader
