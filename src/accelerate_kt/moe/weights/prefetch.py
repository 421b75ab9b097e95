"""Reading mapped experts from disk ahead of their layer, and choosing which layers stay in memory if not all fit.

Left alone, Linux keeps the layers that ran last. A pass then starts with all that are in memory while the disk is idle,
and waits for the disk afterward. So the layers to keep are spread evenly, and the others are read while those compute.
"""

import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from accelerate_kt.utils.host_memory import reclaim_first
from accelerate_kt.utils.limits import room_for_files

Bytes = NDArray[np.uint8]  # a view of a mapped file
LOOKAHEAD = 2  # layers that are read ahead, of those that are not kept
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_reader = ThreadPoolExecutor(1, "kt-prefetch")  # one thread, so that the disk reads in order


class Prefetcher:
    """Tells the model's `Schedule` when one layer runs. Without one, as in a copy of the model, it does nothing."""

    def __init__(self, schedule: "Schedule | None" = None, index: int = 0) -> None:
        self._schedule, self._index = schedule, index

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def before_forward(self) -> None:
        """Note a forward pass. One that checkpointing replays belongs to the backward pass."""
        if self._schedule is not None:
            self._schedule.enter(self._index, is_backward=torch._C._current_graph_task_id() != -1)

    def before_backward_of(self, output: Tensor) -> None:
        """Note the moment at which the backward pass reaches this layer's `output`."""
        if (schedule := self._schedule) is not None and output.requires_grad:
            output.register_hook(lambda _: schedule.enter(self._index, is_backward=True))


class Schedule:
    """Decides what to read and what to release, given each layer's mapped bytes in the order in which they run."""

    def __init__(self, layers: Sequence[Sequence[Bytes]]) -> None:
        self._layers, self._running = layers, 0
        self._requested: set[int] = set()  # since they last ran
        self._passing = self._passing_layers()

    def enter(self, index: int, is_backward: bool) -> None:
        """Release the layer that ran before this one unless it is kept, and start reading those that come next."""
        if index == len(self._layers) - 1 and not is_backward:  # where activations take the most
            self._passing = self._passing_layers()
        upcoming = range(index - 1, -1, -1) if is_backward else range(index + 1, len(self._layers))
        wanted = dict.fromkeys([*upcoming[:1], *[each for each in upcoming if each in self._passing][:LOOKAHEAD]])
        finished, self._running = self._running, index
        if finished != index and finished in self._passing and finished not in wanted:
            _reader.submit(_release, self._layers[finished])
        for each in wanted:
            if each not in self._requested:
                _reader.submit(_read, self._layers[each])
        self._requested = set(wanted)

    def _passing_layers(self) -> set[int]:
        """Return the layers for which there is no room. With less room the set only grows, so little is read anew."""
        sizes, room = [sum(view.nbytes for view in views) for views in self._layers], room_for_files()
        if sum(sizes) <= room:
            return set()
        kept = max(int(room // max(sizes)) - LOOKAHEAD - 1, 0)
        return set(sorted(range(len(sizes)), key=lambda index: index * _GOLDEN_RATIO % 1)[kept:])


def _read(views: Sequence[Bytes]) -> None:
    """Read one byte of each page, without the GIL. `MADV_WILLNEED` would stop at the device's readahead limit."""
    for view in views:
        view[:: mmap.PAGESIZE].max(initial=0)


def _release(views: Sequence[Bytes]) -> None:
    for view in views:
        reclaim_first(view.ctypes.data, view.nbytes)
