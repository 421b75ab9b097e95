"""Resuming a data loader in the order that its interrupted epoch had.

A shuffled order follows from the random state at the start of the epoch, which upstream does not save. So each
prepared loader records that state, and the first pass after a load replays it.
"""

import copy
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter
from accelerate.state import AcceleratorState
from torch.utils._pytree import tree_map_only

from accelerate_kt.utils.overriding import overridden
from accelerate_kt.utils.record import record_of, update_record

Batch = TypeVar("Batch")
LoaderState = dict[str, Any]  # as stored in `data_order_RANK.bin`: tensors and plain values only

# The global generators that a sampler may shuffle with, by their stored keys. "replay" is torch's.
_RNG_SETTERS: dict[str, Callable[[Any], object]] = {
    "replay": torch.set_rng_state,
    "python": random.setstate,
    "numpy": np.random.set_state,
}


def tracks_order() -> bool:
    """Return whether loaders record their order, which they do with KT on."""
    return AcceleratorState._shared_state.get("kt_config") is not None


def prepared_loaders(accelerator: Accelerator) -> list[DataLoaderAdapter]:
    """Return the loaders that `prepare` has wrapped."""
    return [loader for loader in accelerator._dataloaders if hasattr(loader, "base_dataloader")]


def link_to_source(shortened: DataLoaderAdapter, loader: DataLoaderAdapter, skips: bool) -> None:
    """Tie the copy that `skip_first_batches` made to the prepared loader, which is the one that checkpoints know."""
    source = _source_of(loader)
    update_record(shortened, source_loader=source)
    if skips and (epoch := record_of(source).get("resumable_epoch")):  # the script goes on with the epoch that it left
        update_record(source, resumable_epoch=None)
        _restore_order(source, epoch)
    shortened.iteration = source.iteration  # 1.14 starts a copy at epoch 0


def _source_of(loader: DataLoaderAdapter) -> DataLoaderAdapter:
    return record_of(loader).get("source_loader", loader)


def iterate(loader: DataLoaderAdapter, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yield one epoch's `batches`, and record the state that it starts from. After a load, that is the saved one."""
    source = _source_of(loader)
    replay = record_of(source).get("replayed_state")
    update_record(source, replayed_state=None, left_epoch=None, resumable_epoch=None)
    # The first pass after a load stands for one over the prepared loader, even if it is over a copy.
    had_workers = workers_have_started(loader if replay is None else source)
    had_workers = (replay or {}).get("had_workers", had_workers)
    # The order is drawn with the first batch. Dropout must then go on from the checkpoint's state.
    with _using_rng_state(replay or {}):
        start = _snapshot(source, loader.iteration, _rng_state() | {"had_workers": had_workers})
        with _restarting_workers(loader) if had_workers else nullcontext():
            first = list(itertools.islice(batches, 1))
    update_record(source, running_epoch=(loader, start))
    try:
        if first:
            yield first.pop()
        yield from batches
    finally:
        update_record(source, running_epoch=None, left_epoch=None if loader.end_of_dataloader else start)
    if replay:
        source.iteration = loader.iteration


def state_of(loader: DataLoaderAdapter) -> LoaderState:
    """Return what a checkpoint stores of a prepared loader."""
    position = loader.state_dict() if loader.use_stateful_dataloader else None
    record = record_of(loader)
    running: tuple[DataLoaderAdapter, LoaderState] | None = record.get("running_epoch")
    if running is None:
        order = _snapshot(loader, loader.iteration, record.get("replayed_state"))
    else:
        iterated, start = running
        order = _snapshot(loader, iterated.iteration + 1, None) if iterated.end_of_dataloader else start
    return order | {"position": position, "left": record.get("left_epoch"), "has_workers": workers_have_started(loader)}


def restore(loader: DataLoaderAdapter, state: LoaderState, with_position: bool) -> None:
    """Make the loader's next pass repeat the saved epoch. `with_position` lets a stateful loader skip ahead in it."""
    restore_workers(loader, state.get("has_workers", False))
    if with_position and state["position"] and loader.use_stateful_dataloader:
        position, state = state["position"], state["left"] or state
        load_position(loader, position)
        if state["replay"] is None:  # torchdata runs through the finished epoch again, and draws random numbers for it
            with torch.random.fork_rng(devices=[]):
                loader.base_dataloader.state_dict()
    _restore_order(loader, state)
    update_record(loader, left_epoch=state.get("left"), resumable_epoch=state.get("left"))


def load_position(loader: DataLoaderAdapter, position: dict[str, Any]) -> None:
    """Load a stateful loader's position. Upstream's `state_dict` would give the old one until the next batch."""
    loader.dl_state_dict = copy.deepcopy(position)
    type(loader).load_state_dict(loader, position)


def _snapshot(loader: DataLoaderAdapter, epoch: int, start: LoaderState | None) -> LoaderState:
    generators = {role: generator.get_state() for role, generator in _generators(loader).items()}
    seed = getattr(_innermost_sampler(loader), "initial_seed", None)
    return {"epoch": epoch, "generators": generators, "sampler_seed": seed, "replay": None} | (start or {})


def _restore_order(loader: DataLoaderAdapter, state: LoaderState) -> None:
    loader.set_epoch(state["epoch"])
    for role, generator in _generators(loader).items():
        if role in state["generators"]:
            generator.set_state(state["generators"][role])
    if state["sampler_seed"] is not None and hasattr(sampler := _innermost_sampler(loader), "initial_seed"):
        sampler.initial_seed = state["sampler_seed"]
    replayed = {key: state[key] for key in (*_RNG_SETTERS, "had_workers") if state.get(key) is not None}
    update_record(loader, replayed_state=replayed)


def _innermost_sampler(loader: DataLoaderAdapter) -> object:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while hasattr(sampler, "batch_sampler") or hasattr(sampler, "sampler"):
        sampler = sampler.batch_sampler if hasattr(sampler, "batch_sampler") else sampler.sampler
    return sampler


def _generators(loader: DataLoaderAdapter) -> dict[str, torch.Generator]:
    dataset = getattr(loader.dataset, "dataset", None)
    owners = {"loader": loader, "sampler": _innermost_sampler(loader), "dataset": dataset}
    found = {role: getattr(owner, "generator", None) for role, owner in owners.items()}
    return {role: generator for role, generator in found.items() if isinstance(generator, torch.Generator)}


def _rng_state() -> LoaderState:
    numpy = tree_map_only(np.ndarray, np.ndarray.tolist, np.random.get_state(legacy=False))
    return {"replay": torch.get_rng_state(), "python": random.getstate(), "numpy": numpy}


@contextmanager
def _using_rng_state(state: Mapping[str, object]) -> Iterator[None]:
    """Set each global generator that `state` has, and put it back afterward."""
    before, keys = _rng_state(), state.keys() & _RNG_SETTERS.keys()
    for key in keys:
        _RNG_SETTERS[key](state[key])
    try:
        yield
    finally:
        for key in keys:
            _RNG_SETTERS[key](before[key])


def workers_have_started(loader: DataLoaderAdapter) -> bool:
    """Return whether the loader's persistent workers have started, in this job or in the one that it resumes.

    Starting them draws a seed, which a resumed job must not draw a second time.
    """
    if not _has_persistent_workers(loader):
        return False
    return record_of(loader).get("workers_started", False) or loader.base_dataloader._iterator is not None


def restore_workers(loader: DataLoaderAdapter, started: bool) -> None:
    """Record whether the persistent workers had `started` at the checkpoint. If not, drop those that run now."""
    update_record(loader, workers_started=started)
    if _has_persistent_workers(loader) and not started:
        loader.base_dataloader._iterator = None


def _restarting_workers(loader: DataLoaderAdapter) -> AbstractContextManager[None]:
    """Let workers that start a second time draw their seed from a copy of the generator."""
    if not _has_persistent_workers(loader):
        return nullcontext()
    generator = loader.base_dataloader.generator or torch.default_generator
    return overridden(loader.base_dataloader, generator=generator.clone_state())


def _has_persistent_workers(loader: DataLoaderAdapter) -> bool:
    """torchdata's stateful loader does not count, since it starts and restores its workers by itself."""
    return hasattr(loader, "base_dataloader") and loader.persistent_workers and not loader.use_stateful_dataloader
