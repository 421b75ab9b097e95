"""Reading the next layer's mapped experts from disk while the present layer computes."""

import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]  # a view of a mapped file
_reader = ThreadPoolExecutor(1, "kt-prefetch")  # one thread, so that the disk reads in order


class Prefetcher:
    """Reads ahead for one layer: the `following` one's bytes in the forward pass, the `preceding` one's afterward."""

    def __init__(self, preceding: Sequence[Bytes] = (), following: Sequence[Bytes] = ()) -> None:
        self._preceding, self._following = preceding, following

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def before_forward(self) -> None:
        """Start reading the layer that runs next. That is the preceding one if checkpointing is replaying this one."""
        is_replay = torch._C._current_graph_task_id() != -1
        _start_reading(self._preceding if is_replay else self._following)

    def before_backward_of(self, output: Tensor) -> None:
        """Start reading the preceding layer once the backward pass reaches this layer's `output`."""
        if self._preceding and output.requires_grad:
            output.register_hook(lambda _: _start_reading(self._preceding))


def prefetchers(layers: Sequence[Sequence[Bytes]]) -> list[Prefetcher]:
    """Return a prefetcher for each layer, given the layers' mapped bytes in the order in which they run."""
    padded = [(), *layers, ()]
    return [Prefetcher(padded[index], padded[index + 2]) for index in range(len(layers))]


def _start_reading(views: Sequence[Bytes]) -> None:
    if views:
        _reader.submit(_touch, views)


def _touch(views: Sequence[Bytes]) -> None:
    """Read one byte of each page, without the GIL. `MADV_WILLNEED` would stop at the device's readahead limit."""
    for view in views:
        view[:: mmap.PAGESIZE].max(initial=0)
