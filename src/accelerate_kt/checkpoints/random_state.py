"""The global generators that a sampler may shuffle with, in types that load without running pickled code."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

KEYS = ("replay", "python", "numpy")  # as stored. The first is torch's, and earlier files have only that.


def current() -> dict[str, Any]:
    numpy = tree_map_only(np.ndarray, np.ndarray.tolist, np.random.get_state(legacy=False))
    return {"replay": torch.get_rng_state(), "python": random.getstate(), "numpy": numpy}


@contextmanager
def starting_from(state: Mapping[str, Any]) -> Iterator[None]:
    """Afterwards each generator that `state` has is back where it was."""
    before = current()
    _set(state)
    try:
        yield
    finally:
        _set({key: before[key] for key in KEYS if key in state})


def _set(state: Mapping[str, Any]) -> None:
    setters: list[Callable[[Any], Any]] = [torch.set_rng_state, random.setstate, np.random.set_state]
    for key, setter in zip(KEYS, setters, strict=True):
        if key in state:
            setter(state[key])
