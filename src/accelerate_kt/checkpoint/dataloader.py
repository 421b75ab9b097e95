"""Giving a resumed epoch the order that it had.

A shuffled order follows from the random state at the start of the epoch, which upstream does not save. So each
prepared loader remembers that state, and the first pass after a load starts from it.

The global generators that a sampler may shuffle with, in types that load without running pickled code.

Persistent workers. Starting them draws a seed, which a resumed job must not draw a second time.
"""

import copy
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState
from torch.utils._pytree import tree_map_only

from accelerate_kt.utils.overriding import overridden

_RUNNING = "_kt_running_epoch"  # the loader that is being iterated, and the state from which it started
_REPLAY = "_kt_replayed_state"  # for the first pass after a load. Empty if that starts a new epoch.
_LEFT = "_kt_left_epoch"  # the state from which an epoch started that the script broke out of
_RESUMABLE = "_kt_resumable_epoch"  # the same, from a checkpoint
_SOURCE = "_kt_source_loader"
RNG_KEYS = ("replay", "python", "numpy")  # as stored. The first is torch's, and earlier files have only that.
_START = (*RNG_KEYS, "had_workers")


def is_kept() -> bool:
    return AcceleratorState._shared_state.get("kt_config") is not None


def link(shorter: Any, loader: Any, skips: bool) -> None:
    """`skip_first_batches` makes a copy, but checkpoints know only the loader that was prepared."""
    source = vars(shorter)[_SOURCE] = vars(loader).get(_SOURCE, loader)
    if skips and (left := vars(source).pop(_RESUMABLE, None)):  # so the script goes on with it, and not with a new one
        _restore_order(source, left)
    shorter.iteration = source.iteration  # 1.14 starts a copy at epoch 0


def remembering(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    source = vars(loader).get(_SOURCE, loader)
    replay = vars(source).pop(_REPLAY, None)
    vars(source).update({_LEFT: None, _RESUMABLE: None})
    # The first pass after a load stands for one over the prepared loader, even if it is over a copy.
    had_workers = workers_have_started(loader if replay is None else source)
    had_workers = (replay or {}).get("had_workers", had_workers)
    # The order is drawn with the first batch. Dropout must then go on from the checkpoint's state.
    with starting_from_rng_state(replay or {}):
        start = _snapshot(source, loader.iteration, rng_state() | {"had_workers": had_workers})
        with starting_workers(loader, again=had_workers):
            first = list(itertools.islice(batches, 1))
    vars(source)[_RUNNING] = loader, start
    try:
        if first:
            yield first.pop()
        yield from batches
    finally:
        vars(source).pop(_RUNNING, None)
        vars(source)[_LEFT] = None if loader.end_of_dataloader else start
    if replay:
        source.iteration = loader.iteration


def state_of(loader: Any) -> dict[str, Any]:
    position = loader.state_dict() if loader.use_stateful_dataloader else None
    rest = {"position": position, "left": vars(loader).get(_LEFT), "has_workers": workers_have_started(loader)}
    return _order_of(loader) | rest


def _order_of(loader: Any) -> dict[str, Any]:
    if _RUNNING not in vars(loader):
        return _snapshot(loader, loader.iteration, vars(loader).get(_REPLAY))
    running, start = vars(loader)[_RUNNING]
    return _snapshot(loader, running.iteration + 1, None) if running.end_of_dataloader else start


def restore(loader: Any, state: dict[str, Any], with_position: bool) -> None:
    restore_workers(loader, state.get("has_workers", False))
    if with_position and state["position"] and loader.use_stateful_dataloader:
        position, state = state["position"], state["left"] or state
        load_position(loader, position)
        if state["replay"] is None:  # torchdata runs through the finished epoch again, and draws random numbers for it
            with torch.random.fork_rng(devices=[]):
                loader.base_dataloader.state_dict()
    _restore_order(loader, state)
    vars(loader).update(dict.fromkeys((_LEFT, _RESUMABLE), state.get("left")))


def load_position(loader: Any, position: dict[str, Any]) -> None:
    """Load a stateful loader. Upstream's `state_dict` would give its old position until the next batch."""
    loader.dl_state_dict = copy.deepcopy(position)
    type(loader).load_state_dict(loader, position)


def _restore_order(loader: Any, state: dict[str, Any]) -> None:
    loader.set_epoch(state["epoch"])
    for role, generator in _generators(loader).items():
        if role in state["generators"]:
            generator.set_state(state["generators"][role])
    if state["sampler_seed"] is not None and hasattr(_sampler(loader), "initial_seed"):
        _sampler(loader).initial_seed = state["sampler_seed"]
    vars(loader)[_REPLAY] = {key: state[key] for key in _START if state.get(key) is not None}


def _snapshot(loader: Any, epoch: int, start: dict[str, Any] | None) -> dict[str, Any]:
    generators = {role: generator.get_state() for role, generator in _generators(loader).items()}
    seed = getattr(_sampler(loader), "initial_seed", None)
    return {"epoch": epoch, "generators": generators, "sampler_seed": seed, "replay": None} | (start or {})


def _sampler(loader: Any) -> Any:
    """The innermost one."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while hasattr(sampler, "batch_sampler") or hasattr(sampler, "sampler"):
        sampler = sampler.batch_sampler if hasattr(sampler, "batch_sampler") else sampler.sampler
    return sampler


def _generators(loader: Any) -> dict[str, torch.Generator]:
    owners = {"loader": loader, "sampler": _sampler(loader), "dataset": getattr(loader.dataset, "dataset", None)}
    found = {role: getattr(owner, "generator", None) for role, owner in owners.items()}
    return {role: generator for role, generator in found.items() if isinstance(generator, torch.Generator)}


def rng_state() -> dict[str, Any]:
    numpy = tree_map_only(np.ndarray, np.ndarray.tolist, np.random.get_state(legacy=False))
    return {"replay": torch.get_rng_state(), "python": random.getstate(), "numpy": numpy}


@contextmanager
def starting_from_rng_state(state: Mapping[str, Any]) -> Iterator[None]:
    """Afterwards each generator that `state` has is back where it was."""
    before = rng_state()
    _set(state)
    try:
        yield
    finally:
        _set({key: before[key] for key in RNG_KEYS if key in state})


def _set(state: Mapping[str, Any]) -> None:
    setters: list[Callable[[Any], Any]] = [torch.set_rng_state, random.setstate, np.random.set_state]
    for key, setter in zip(RNG_KEYS, setters, strict=True):
        if key in state:
            setter(state[key])


_STARTED = "_kt_workers_started"  # by the job that saved the checkpoint


def workers_have_started(loader: Any) -> bool:
    return _persist(loader) and (vars(loader).get(_STARTED, False) or loader.base_dataloader._iterator is not None)


def restore_workers(loader: Any, started: bool) -> None:
    vars(loader)[_STARTED] = started
    if _persist(loader) and not started:
        loader.base_dataloader._iterator = None


def starting_workers(loader: Any, again: bool) -> AbstractContextManager[None]:
    """Around a pass's first batch. If workers start `again`, their seed comes from a copy of the generator."""
    if not (again and _persist(loader)):
        return nullcontext()
    original = loader.base_dataloader.generator or torch.default_generator
    return overridden(loader.base_dataloader, generator=original.clone_state())


def _persist(loader: Any) -> bool:
    """Not with torchdata, which starts and restores its workers by itself."""
    return hasattr(loader, "base_dataloader") and loader.persistent_workers and not loader.use_stateful_dataloader
