"""Cutting a layer's work into groups of experts, and choosing where each group runs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_kt.moe.ops.mlp import Group

# On the host, a group's activations should stay in the cache, and still give every thread work.
_VALUES_FOR_A_THREAD = 2**21
STREAMED_WEIGHTS, STREAMED_ROWS = 2**25, 2**13  # in one group, unless a single expert has more


class Step(NamedTuple):
    group: Group
    is_streamed: bool


def schedule(choices: Tensor, experts: int, width: int, expert_size: int, threshold: float = math.inf) -> list[Step]:
    """Experts with at least `threshold` tokens are streamed. A choice that is not held here is left out.

    The host's groups stand between the streamed ones, so that they run while the device is busy.
    """
    flat = choices.flatten()
    held = ((flat >= 0) & (flat < experts)).nonzero().flatten()
    chosen, order = flat[held].sort(stable=True)
    busy, counts = chosen.unique_consecutive(return_counts=True)
    positions = dict(zip(busy.tolist(), held[order].split(counts.tolist()), strict=True))
    quiet = {expert: found for expert, found in positions.items() if len(found) < threshold}
    crowded = {expert: found for expert, found in positions.items() if expert not in quiet}
    on_host = list(_groups(quiet, choices.shape[1], torch.get_num_threads() * _VALUES_FOR_A_THREAD // width, experts))
    streamed = list(_groups(crowded, choices.shape[1], STREAMED_ROWS, STREAMED_WEIGHTS // expert_size))
    turns = [(index / len(streamed), Step(group, True)) for index, group in enumerate(streamed)]
    turns += [(index / len(on_host), Step(group, False)) for index, group in enumerate(on_host)]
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
