"""Cuts a layer's work into groups of experts, and gives each group an executor: the host, or one on a GPU."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from accelerate_kt.kernels.bindings import Rounds
from accelerate_kt.kernels.grouped_gemm import spans
from accelerate_kt.kernels.precision import compute_dtype
from accelerate_kt.moe.ops.mlp import Group, Projection, Sinks
from accelerate_kt.quantization.base import Weights
from accelerate_kt.utils.timing import Span

# On the host, a group's activations should stay in the cache, and still give every thread work.
_VALUES_PER_THREAD = 2**21
STREAMED_WEIGHTS, STREAMED_ROWS = 2**26, 2**13  # the most in one streamed group, unless a single expert has more

_FREE_ROWS = 128  # up to which a GPU's product takes no longer than reading the weights, so that padding costs nothing

Stacks = Sequence[Weights | None]  # the fields of one or two `Projection`s


class StagedGroup(NamedTuple):
    """A group, its weights and its gradient sinks, all on the executor's device and numbered alike."""

    group: Group
    stacks: Stacks
    sinks: Sinks

    @property
    def projections(self) -> list[Projection]:
        stacks: Sequence[Any] = self.stacks
        return [Projection(*stacks[start : start + 4]) for start in range(0, len(stacks), 4)]


class Executor(Protocol):
    """A place where groups run. The arithmetic is the same in all."""

    device: torch.device
    keeps_activations: bool  # for the backward pass, which otherwise recomputes them

    def compute_dtype(self, precision: torch.dtype) -> torch.dtype:
        """Return the dtype to multiply in, where stock code would use `precision`."""

    def stage(
        self, group: Group, stacks: Stacks, dtype: torch.dtype, sinks: Sinks = ()
    ) -> AbstractContextManager[StagedGroup]:
        """Make a group's part of the host's `stacks` available on `device`, inside a `with` block."""

    def flush(self) -> None:
        """Wait until the gradients of all groups so far have reached their sinks, and no stack is read any more."""


class HostExecutor:
    """Runs groups on the CPU, reading the weights where they lie."""

    device, keeps_activations = torch.device("cpu"), True

    def compute_dtype(self, precision: torch.dtype) -> torch.dtype:
        return compute_dtype(precision)

    @contextmanager
    def stage(self, group: Group, stacks: Stacks, dtype: torch.dtype, sinks: Sinks = ()) -> Iterator[StagedGroup]:
        with Span("host_experts", "host_experts"):
            yield StagedGroup(group, stacks, sinks)

    def flush(self) -> None:
        pass


HOST = HostExecutor()


class DeviceExecutor(Executor, Protocol):
    """An executor on a GPU, which gets the experts that have at least `threshold` tokens."""

    threshold: float


class ResidentExecutor(Executor, Protocol):
    """An executor on a GPU, which holds the weights of some `experts`."""

    experts: Sequence[int]


class Step(NamedTuple):
    """One group, and where it runs."""

    group: Group
    executor: Executor
    trains: bool = True  # otherwise no parameter of its experts gets a gradient


Positions = dict[int, NDArray[np.int64]]  # each expert's places in `topk_ids.flatten()`


def schedule(
    topk_ids: Tensor,
    up: Weights,
    down: Weights,
    streamer: DeviceExecutor | None,
    resident: ResidentExecutor | None = None,
    trained: Container[int] | None = None,
) -> list[Step]:
    """Sort `topk_ids` [tokens, top_k] by expert, and cut them into steps. An index outside `up` is left out.

    `up` and `down` are [experts, out, in]. The host's steps alternate with the device's, so that the CPU works while
    the device is busy. If only some experts are `trained`, they get steps of their own.
    """
    (experts, _, hidden), top_k, flat = up.shape, topk_ids.shape[1], topk_ids.numpy().ravel()
    order = np.flatnonzero((flat >= 0) & (flat < experts))
    order = order[flat[order].astype(np.min_scalar_type(experts)).argsort(kind="stable")]  # a radix sort
    counts = np.bincount(flat[order], minlength=experts).tolist()
    left = {e: order[span] for e, span in enumerate(spans(counts)) if counts[e]}

    def take(
        executor: Executor, wanted: Callable[[int], bool], cut: Callable[[Positions], Iterator[Group]]
    ) -> list[Step]:
        own = {expert: left.pop(expert) for expert in list(filter(wanted, left))}
        parts = {
            trains: {e: own[e] for e in own if (trained is None or e in trained) == trains} for trains in (True, False)
        }
        return [Step(group, executor, trains) for trains, part in parts.items() for group in cut(part)]

    most_experts = STREAMED_WEIGHTS // (up.shape[1:].numel() + down.shape[1:].numel())
    for_device = functools.partial(_padded_groups, top_k=top_k, padding=len(flat), most_experts=most_experts)
    for_host = functools.partial(_groups, top_k=top_k, most_rows=torch.get_num_threads() * _VALUES_PER_THREAD // hidden)
    queues = [
        take(resident, resident.experts.__contains__, for_device) if resident else [],
        take(streamer, lambda expert: counts[expert] >= streamer.threshold, for_device) if streamer else [],
        take(HOST, lambda _: True, for_host),
    ]
    turns = [(index / len(queue), step) for queue in queues for index, step in enumerate(queue)]
    return [step for _, step in sorted(turns, key=lambda turn: turn[0])]


def _groups(positions: Positions, top_k: int, most_rows: int) -> Iterator[Group]:
    batches: list[list[int]] = []
    rows = 0
    for expert, found in positions.items():
        rows += len(found)
        if not batches or rows > most_rows:
            batches.append([])
            rows = len(found)
        batches[-1].append(expert)
    for experts in batches:
        joined = np.concatenate([positions[expert] for expert in experts])
        counts = [len(positions[expert]) for expert in experts]
        yield Group(experts, counts, torch.from_numpy(joined), torch.from_numpy(joined // top_k))


def _padded_groups(positions: Positions, top_k: int, padding: int, most_experts: int) -> Iterator[Group]:
    """Group experts with about as many rows, and pad them to the same number, for batched products.

    Before Hopper, torch's grouped product is a loop that waits for the GPU. A padded row repeats its expert's first
    token, with the position `padding`.
    """
    batches: list[tuple[int, list[int]]] = []  # each with the rows of its busiest expert
    for expert in sorted(positions, key=lambda expert: -len(positions[expert])):
        height, batch = batches[-1] if batches else (0, [])
        is_full = len(batch) >= most_experts or (len(batch) + 1) * height > STREAMED_ROWS
        if not batch or is_full or height > max(2 * len(positions[expert]), _FREE_ROWS):
            batches.append((len(positions[expert]), []))
        batches[-1][1].append(expert)
    for height, experts in batches:
        places, tokens = np.full((len(experts), height), padding), np.empty((len(experts), height), np.int64)
        for row, found in enumerate(positions[expert] for expert in sorted(experts)):
            places[row, : len(found)], tokens[row] = found, found[0]
            tokens[row, : len(found)] = found
        flat, token_ids = places.ravel(), tokens.ravel() // top_k
        rounds, counts = _rounds(np.flatnonzero(flat != padding), token_ids), [height] * len(experts)
        yield Group(sorted(experts), counts, torch.from_numpy(flat), torch.from_numpy(token_ids), rounds)


def _rounds(rows: NDArray[np.int64], tokens: NDArray[np.int64]) -> Rounds:
    """Order the rows so that round `n` has each token's `n`th row."""
    rows = rows[tokens[rows].argsort(kind="stable")]
    turns = np.arange(len(rows)) - np.searchsorted(tokens[rows], tokens[rows])
    rows = rows[turns.argsort(kind="stable")]
    return Rounds(torch.from_numpy(rows), torch.from_numpy(tokens[rows]), np.bincount(turns).tolist())
