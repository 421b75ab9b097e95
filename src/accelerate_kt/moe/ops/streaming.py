"""The executor that copies each group of experts to a GPU for one use, and its gradients back.

A group is gathered into a pinned buffer, copied on a stream of its own, and dequantized or upcast on the device. The
host only queues the device's work, so it gathers one group while the one before is copied and a third is computed.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from accelerate_kt.moe.ops.mlp import GradientSink, Group, Sinks, StackSink
from accelerate_kt.moe.ops.schedule import Stacks, StagedGroup
from accelerate_kt.quantization.base import QuantizedTensor, Weights

IN_FLIGHT = 3  # groups
_ALIGNMENT = 256  # bytes


class Streamer:
    """Runs a model's experts that have at least `threshold` tokens on `device`."""

    keeps_activations = False  # recomputing costs the device little, and it is short of memory

    def __init__(self, device: torch.device, threshold: float = 0) -> None:
        self.device, self.threshold = device, threshold
        self.is_measured = False  # a measured threshold gives way to a checkpoint's, and one that the user set does not
        self._backend = torch.get_device_module(device)
        self._copy_stream = self._backend.Stream(device)
        self._buffers = deque(_StagingBuffer() for _ in range(IN_FLIGHT))

    def __reduce__(self) -> tuple[type, tuple[torch.device, float]]:
        return type(self), (self.device, self.threshold)

    def compute_dtype(self, precision: torch.dtype) -> torch.dtype:
        return precision

    @contextmanager
    def stage(self, group: Group, stacks: Stacks, dtype: torch.dtype, sinks: Sinks = ()) -> Iterator[StagedGroup]:
        """Copy the group's part of `stacks` to the device, as `dtype`, with its experts numbered from 0.

        The gradients that the block computes reach `sinks` by the next `flush`.
        """
        self._buffers.rotate(-1)
        buffer, count = self._buffers[0], len(group.experts)
        buffer.finish()
        compute_stream = self._backend.current_stream(self.device)

        def upload(source: Tensor, entries: Sequence[int] = group.experts) -> Tensor:
            pinned = buffer.allocate(source, len(entries))
            for place, entry in zip(pinned, entries, strict=True):
                place.copy_(source[entry])
            with self._backend.stream(self._copy_stream):
                buffer.uploads.append(torch.empty_like(pinned, device=self.device).copy_(pinned, non_blocking=True))
            return buffer.uploads[-1]

        try:
            positions, token_ids = (upload(indices[None], [0])[0] for indices in (group.positions, group.token_ids))
            arrived = [
                s.map(upload) if isinstance(s, QuantizedTensor) else s if s is None else upload(s) for s in stacks
            ]
        finally:
            compute_stream.wait_stream(self._copy_stream)
            buffer.done = compute_stream.record_event()
        landings = {sink: buffer.allocate(sink.template, count) for sink in sinks if sink}
        on_device = {sink: StackSink(torch.empty_like(pinned, device=self.device)) for sink, pinned in landings.items()}
        staged = StagedGroup(
            Group(range(count), group.counts, positions, token_ids),
            [_upcast(stack, dtype) for stack in arrived],
            [sink and on_device[sink] for sink in sinks],
        )
        try:
            yield staged
            for sink, pinned in landings.items():
                buffer.downloads.append(
                    (sink, group.experts, pinned.copy_(on_device[sink].result(), non_blocking=True))
                )
        finally:
            buffer.done = compute_stream.record_event()

    def flush(self) -> None:
        for buffer in self._buffers:
            if buffer.downloads:
                buffer.finish()


class _StagingBuffer:
    """Pinned host memory for one group, and what the device may still be doing with it."""

    def __init__(self) -> None:
        self._bytes, self._used = torch.empty(0, dtype=torch.uint8, device="cpu"), 0
        self.done: torch.Event | None = None
        self.uploads: list[Tensor] = []  # freed earlier, their memory could go to the next copy while it is still read
        self.downloads: list[tuple[GradientSink, Sequence[int], Tensor]] = []  # for which experts, and the values

    def finish(self) -> None:
        """Wait for the device, hand the gradients that have arrived to their sinks, and make the memory reusable."""
        if self.done is not None:
            self.done.synchronize()
        for sink, experts, values in self.downloads:
            sink.write(experts, values)
        self.done, self.uploads, self.downloads, self._used = None, [], [], 0

    def allocate(self, like: Tensor, count: int) -> Tensor:
        """Return a pinned tensor of shape [count, *like.shape[1:]], with the dtype and memory layout of `like`."""
        if like.ndim == 3 and like.stride(1) == 1 != like.stride(2):
            return self.allocate(like.mT, count).mT
        shape = count, *like.shape[1:]
        size = math.prod(shape) * like.itemsize
        start, self._used = self._used, self._used + -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._used > len(self._bytes):  # earlier views keep the old one alive
            with torch.inference_mode(False):
                length = 1 << self._used.bit_length()  # torch pins a power of two anyway
                self._bytes = torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self._bytes[start : start + size].view(like.dtype).view(shape)


def _upcast(stack: Weights | None, dtype: torch.dtype) -> Tensor | None:
    return (
        stack.dequantize(dtype) if isinstance(stack, QuantizedTensor) else stack if stack is None else stack.to(dtype)
    )
