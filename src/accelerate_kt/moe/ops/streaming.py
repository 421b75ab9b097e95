"""Copying groups of experts to a device for one use, and their gradients back.

A group is gathered into a page-locked buffer, crosses on a stream of its own, and is widened on the device. The host
only queues the device's work, so it gathers the next group while that one crosses and the one before is computed.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accelerate_kt.moe.ops.mlp import Grads, Group
from accelerate_kt.quantization.base import QuantizedTensor, Weights

IN_FLIGHT = 3  # groups
_ALIGNMENT = 256


class DeviceGroup(NamedTuple):
    """On the device, with the group's experts numbered from 0."""

    group: Group
    stacks: list[Any]
    grads: Grads


class _Slot:
    """A host buffer, and what the device may still be doing with it."""

    def __init__(self) -> None:
        self._buffer, self._used = torch.empty(0, dtype=torch.uint8, device="cpu"), 0
        self.done: Any = None  # an event
        self.in_use: list[Any] = []  # freed earlier, their memory could go to the next copy while it is still read
        self.returning: list[tuple[Tensor, Tensor, Sequence[int]]] = []  # from, to, for which experts

    def finish(self) -> None:
        if self.done is not None:
            self.done.synchronize()
        for arrived, grad, experts in self.returning:
            for values, expert in zip(arrived, experts, strict=True):
                grad[expert] = values
        self.done, self.in_use, self.returning, self._used = None, [], [], 0

    def room(self, like: Tensor, count: int) -> Tensor:
        """For `count` entries of `like`, laid out as those are."""
        if like.ndim == 3 and like.stride(1) == 1 != like.stride(2):
            return self.room(like.mT, count).mT
        shape = count, *like.shape[1:]
        size = math.prod(shape) * like.itemsize
        start, self._used = self._used, self._used + -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._used > len(self._buffer):  # earlier views keep the old one alive
            with torch.inference_mode(False):
                length = 1 << self._used.bit_length()  # torch locks a power of two anyway
                self._buffer = torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self._buffer[start : start + size].view(like.dtype).view(shape)


class Streamer:
    """One for a model. Experts with at least `threshold` tokens are computed on `device`."""

    def __init__(self, device: torch.device, threshold: float = 0) -> None:
        self.device, self.threshold = device, threshold
        self.is_measured = False  # whether the threshold was, so that a checkpoint's may replace it
        self._backend = torch.get_device_module(device)
        self._stream = self._backend.Stream(device)
        self._slots = deque(_Slot() for _ in range(IN_FLIGHT))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device, self.threshold)

    @contextmanager
    def crossing(
        self, group: Group, stacks: Sequence[Weights | None], dtype: torch.dtype, grads: Grads = ()
    ) -> Iterator[DeviceGroup]:
        """The group's part of `stacks`, widened to `dtype`. Its part of `grads` is whole after `collect_grads`."""
        self._slots.rotate(-1)
        slot, count = self._slots[0], len(group.experts)
        slot.finish()
        computing = self._backend.current_stream(self.device)

        def cross(source: Tensor, entries: Sequence[int] = group.experts) -> Tensor:
            room = slot.room(source, len(entries))
            for place, entry in zip(room, entries, strict=True):
                place.copy_(source[entry])
            with self._backend.stream(self._stream):
                slot.in_use.append(torch.empty_like(room, device=self.device).copy_(room, non_blocking=True))
            return slot.in_use[-1]

        try:
            positions, rows = (cross(indices[None], [0])[0] for indices in (group.positions, group.rows))
            arrived = [s.map(cross) if isinstance(s, QuantizedTensor) else s if s is None else cross(s) for s in stacks]
        finally:
            computing.wait_stream(self._stream)
            slot.done = computing.record_event()
        rooms = [None if grad is None else slot.room(grad, count) for grad in grads]
        there = DeviceGroup(
            Group(range(count), group.counts, positions, rows),
            [_widened(stack, dtype) for stack in arrived],
            [None if room is None else torch.empty_like(room, device=self.device) for room in rooms],
        )
        try:
            yield there
            for room, computed, grad in zip(rooms, there.grads, grads, strict=True):
                if room is not None and computed is not None and grad is not None:
                    room.copy_(computed, non_blocking=True)
                    slot.returning.append((room, grad, group.experts))
        finally:
            slot.done = computing.record_event()

    def collect_grads(self) -> None:
        for slot in self._slots:
            if slot.returning:
                slot.finish()


def _widened(stack: Weights | None, dtype: torch.dtype) -> Tensor | None:
    return stack.decoded(dtype) if isinstance(stack, QuantizedTensor) else stack if stack is None else stack.to(dtype)
