"""Giving a resumed epoch the order that it had.

A shuffled order follows from the random state at the start of the epoch, which upstream does not save. So each
prepared loader remembers that state, and the first pass after a load starts from it.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.state import AcceleratorState

from accelerate_kt.checkpoints import random_state, workers

_RUNNING = "_kt_running_epoch"  # the loader that is being iterated, and the state from which it started
_REPLAY = "_kt_replayed_state"  # for the first pass after a load. Empty if that starts a new epoch.
_LEFT = "_kt_left_epoch"  # the state from which an epoch started that the script broke out of
_RESUMABLE = "_kt_resumable_epoch"  # the same, from a checkpoint
_SOURCE = "_kt_source_loader"
_START = (*random_state.KEYS, "had_workers")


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
    had_workers = workers.have_started(loader if replay is None else source)
    had_workers = (replay or {}).get("had_workers", had_workers)
    # The order is drawn with the first batch. Dropout must then go on from the checkpoint's state.
    with random_state.starting_from(replay or {}):
        start = _snapshot(source, loader.iteration, random_state.current() | {"had_workers": had_workers})
        with workers.starting(loader, again=had_workers):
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
    rest = {"position": position, "left": vars(loader).get(_LEFT), "has_workers": workers.have_started(loader)}
    return _order_of(loader) | rest


def _order_of(loader: Any) -> dict[str, Any]:
    if _RUNNING not in vars(loader):
        return _snapshot(loader, loader.iteration, vars(loader).get(_REPLAY))
    running, start = vars(loader)[_RUNNING]
    return _snapshot(loader, running.iteration + 1, None) if running.end_of_dataloader else start


def restore(loader: Any, state: dict[str, Any], with_position: bool) -> None:
    workers.restore(loader, state.get("has_workers", False))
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
