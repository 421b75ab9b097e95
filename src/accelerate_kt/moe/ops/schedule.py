"""Cuts a layer's work into groups of experts, and gives each group an executor: the host, or a streamer."""

from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from accelerate_kt.kernels.precision import compute_dtype
from accelerate_kt.moe.ops.mlp import Group, Projection, Sinks
from accelerate_kt.quantization.base import Weights

# On the host, a group's activations should stay in the cache, and still give every thread work.
_VALUES_PER_THREAD = 2**21
STREAMED_WEIGHTS, STREAMED_ROWS = 2**25, 2**13  # the most in one streamed group, unless a single expert has more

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
        """Wait until the gradients of all groups so far have reached their sinks."""


class HostExecutor:
    """Runs groups on the CPU, reading the weights where they lie."""

    device, keeps_activations = torch.device("cpu"), True

    def compute_dtype(self, precision: torch.dtype) -> torch.dtype:
        return compute_dtype(precision)

    def stage(
        self, group: Group, stacks: Stacks, dtype: torch.dtype, sinks: Sinks = ()
    ) -> AbstractContextManager[StagedGroup]:
        return nullcontext(StagedGroup(group, stacks, sinks))

    def flush(self) -> None:
        pass


HOST = HostExecutor()


class DeviceExecutor(Executor, Protocol):
    """An executor on a GPU, which gets the experts that have at least `threshold` tokens."""

    threshold: float


class Step(NamedTuple):
    """One group, and where it runs."""

    group: Group
    executor: Executor
    trains: bool = True  # otherwise no parameter of its experts gets a gradient


def schedule(
    topk_ids: Tensor, up: Weights, down: Weights, streamer: DeviceExecutor | None, trained: Container[int] | None = None
) -> list[Step]:
    """Sort `topk_ids` [tokens, top_k] by expert, and cut them into steps. An index outside `up` is left out.

    `up` and `down` are [experts, out, in]. The host's steps alternate with the streamed ones, so that the CPU works
    while the device is busy. If only some experts are `trained`, they get steps of their own.
    """
    (experts, _, hidden), top_k = up.shape, topk_ids.shape[1]
    flat = topk_ids.flatten()
    local = ((flat >= 0) & (flat < experts)).nonzero().flatten()
    sorted_ids, order = flat[local].sort(stable=True)
    used, counts = sorted_ids.unique_consecutive(return_counts=True)
    positions = dict(zip(used.tolist(), local[order].split(counts.tolist()), strict=True))

    def steps(executor: Executor, own: dict[int, Tensor], most_rows: int, most_experts: int) -> list[Step]:
        parts = {
            trains: {e: own[e] for e in own if (trained is None or e in trained) == trains} for trains in (True, False)
        }
        return [
            Step(g, executor, trains)
            for trains in parts
            for g in _groups(parts[trains], top_k, most_rows, most_experts)
        ]

    queues: list[list[Step]] = []
    if streamer is not None:
        busy = {expert: rows for expert, rows in positions.items() if len(rows) >= streamer.threshold}
        positions = {expert: rows for expert, rows in positions.items() if expert not in busy}
        most_experts = STREAMED_WEIGHTS // (up.shape[1:].numel() + down.shape[1:].numel())
        queues.append(steps(streamer, busy, STREAMED_ROWS, most_experts))
    most_rows = torch.get_num_threads() * _VALUES_PER_THREAD // hidden
    queues.append(steps(HOST, positions, most_rows, experts))
    turns = [(index / len(queue), step) for queue in queues for index, step in enumerate(queue)]
    return [step for _, step in sorted(turns, key=lambda turn: turn[0])]


def _groups(positions: dict[int, Tensor], top_k: int, most_rows: int, most_experts: int) -> Iterator[Group]:
    batches: list[list[int]] = []
    rows = 0
    for expert, found in positions.items():
        rows += len(found)
        if not batches or rows > most_rows or len(batches[-1]) >= most_experts:
            batches.append([])
            rows = len(found)
        batches[-1].append(expert)
    for experts in batches:
        joined = torch.cat([positions[expert] for expert in experts])
        yield Group(experts, [len(positions[expert]) for expert in experts], joined, joined // top_k)
