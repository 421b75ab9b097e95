"""Adds up where this process's time goes, and names those spans for torch's profiler."""

import time
from typing import Literal

import torch

Kind = Literal["host_experts", "copies", "other_ranks"]
seconds: dict[Kind, float] = {"host_experts": 0.0, "copies": 0.0, "other_ranks": 0.0}


class Span:
    """A `with` block that is a profiler range. With a `kind`, its time counts in `seconds`, so those must not nest."""

    __slots__ = ("_kind", "_name", "_range", "_start")

    def __init__(self, name: str, kind: Kind | None = None) -> None:
        self._name, self._kind = name, kind

    def __enter__(self) -> None:
        # A range costs ten microseconds even if nothing records it.
        self._range = (
            torch.profiler.record_function(f"kt::{self._name}") if torch.autograd._profiler_enabled() else None
        )
        if self._range is not None:
            self._range.__enter__()
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        if self._kind is not None:
            seconds[self._kind] += time.perf_counter() - self._start
        if self._range is not None:
            self._range.__exit__(None, None, None)
