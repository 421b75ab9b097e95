"""Rows that are picked from a tensor, or added to one, without a copy in between."""

from typing import NamedTuple

from torch import Tensor


class Picked(NamedTuple):
    """Stands for `source[order]`."""

    source: Tensor
    order: Tensor


class Total(NamedTuple):
    """Row `i` of a product, times any `scales[i]`, is added to `sums[order[i]]`."""

    sums: Tensor
    order: Tensor
    scales: Tensor | None = None  # [rows, 1]


Rows = Tensor | Picked


def source_of(rows: Rows) -> Tensor:
    return rows.source if isinstance(rows, Picked) else rows


def copied(rows: Rows) -> Tensor:
    return rows.source.index_select(0, rows.order) if isinstance(rows, Picked) else rows
