"""Counts the tokens that one layer's experts get."""

import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from accelerate_kt.utils import timing

Load = NDArray[np.int64]  # a count of tokens for each expert


def load_of(topk_ids: Tensor, num_experts: int) -> Load:
    """Count each expert's tokens in `topk_ids`, which is int64 on the host. Other indices are left out."""
    ids = topk_ids.numpy().ravel()
    return np.bincount(np.minimum(ids.view(np.uint64), num_experts).view(np.int64), minlength=num_experts + 1)[:-1]


class Usage:
    """A layer's totals over all ranks. A pass that gradient checkpointing replays does not count."""

    def __init__(self, num_experts: int) -> None:
        self.load: Load = np.zeros(num_experts, np.int64)
        self.tokens = 0.0
        self.start: tuple[float, dict[timing.Kind, float]] | None = None  # the first pass's time, and `timing.seconds`

    def begin_pass(self) -> None:
        """Note the time, if this is the first."""
        self.start = self.start or (time.perf_counter(), dict(timing.seconds))

    def add(self, own_tokens: int, own_load: Load, load: Load) -> None:
        """Count a pass, given this rank's tokens and their load, and the load of all ranks' tokens."""
        if torch._C._current_graph_task_id() == -1:
            self.load += load
            self.tokens += own_tokens if load is own_load else own_tokens * load.sum() / max(own_load.sum(), 1)
