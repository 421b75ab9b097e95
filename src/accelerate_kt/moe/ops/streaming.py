"""The executors on a GPU: one copies each group of experts there for one use, and one keeps some weights there.

Weights are copied on a stream of their own, straight from page-locked memory if possible, and else through a pinned
buffer. They are dequantized or upcast on the device. The host only queues the device's work, so it prepares one group
while the one before is copied and a third is computed.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from accelerate_kt.kernels.bindings import Rounds
from accelerate_kt.moe.ops.mlp import GradientSink, Group, Sinks, StackSink
from accelerate_kt.moe.ops.page_locking import page_lock
from accelerate_kt.moe.ops.schedule import Stacks, StagedGroup
from accelerate_kt.quantization.base import QuantizedTensor, Weights
from accelerate_kt.utils import write_tracking
from accelerate_kt.utils.timing import Span

IN_FLIGHT = 3  # groups
_ALIGNMENT = 256  # bytes
_THIN = 2**17  # values of one expert, below which a call to copy them costs more than a second copy
_FIELDS = 4  # of a `Projection`, of which the first is its weight


class Streamer:
    """Runs a model's experts that have at least `threshold` tokens on `device`."""

    keeps_activations = False  # recomputing costs the device little, and it is short of memory

    def __init__(self, device: torch.device, threshold: float = 0) -> None:
        self.device, self.threshold = device, threshold
        self.is_measured = False  # a measured threshold gives way to a checkpoint's, and one that the user set does not
        self.has_residents = False  # on any rank
        self._backend = torch.get_device_module(device)
        self._copy_stream = self._backend.Stream(device)
        self._buffers = deque(_StagingBuffer() for _ in range(IN_FLIGHT))
        self._sources: list[Tensor] = []  # the weights that the device may still be reading where they lie

    def __reduce__(self) -> tuple[type, tuple[torch.device, float]]:
        return type(self), (self.device, self.threshold)

    def compute_dtype(self, precision: torch.dtype) -> torch.dtype:
        return precision

    @contextmanager
    def stage(
        self, group: Group, stacks: Stacks, dtype: torch.dtype, sinks: Sinks = (), present: Mapping[int, Weights] = {}
    ) -> Iterator[StagedGroup]:
        """Copy the group's part of `stacks` to the device, as `dtype`, with its experts numbered from 0.

        `present` has the parts that are there already, by their index in `stacks`. The gradients that the block
        computes reach `sinks` by the next `flush`.
        """
        self._buffers.rotate(-1)
        buffer, count = self._buffers[0], len(group.experts)
        compute_stream = self._backend.current_stream(self.device)

        def upload(index: int, stack: Weights | None) -> Weights | None:
            if stack is None or index in present:
                return present.get(index)
            if isinstance(stack, QuantizedTensor):
                return stack.map(lambda part: self._upload(part, group.experts, part.dtype, may_lock=True))
            sent_as = dtype if dtype.itemsize < stack.itemsize else stack.dtype
            return self._upload(stack, group.experts, sent_as, may_lock=index % _FIELDS == 0)

        with Span("upload", "copies"):
            buffer.finish()
            try:
                numbered = self._upload_indices(group)
                arrived = list(itertools.starmap(upload, enumerate(stacks)))
            finally:
                compute_stream.wait_stream(self._copy_stream)
                buffer.done = compute_stream.record_event()
        # Gradients are computed in `dtype`, and upcast only on the host.
        landings = {sink: buffer.allocate(sink.template, count, dtype) for sink in sinks if sink}
        on_device = {sink: StackSink(torch.empty_like(pinned, device=self.device)) for sink, pinned in landings.items()}
        try:
            with Span("device_experts"):
                upcast = [_upcast(stack, dtype) for stack in arrived]
                yield StagedGroup(numbered, upcast, [sink and on_device[sink] for sink in sinks])
            for sink, pinned in landings.items():
                values = pinned.copy_(on_device[sink].result(), non_blocking=True)
                buffer.downloads.append((sink, group.experts, values))
        finally:
            buffer.done = compute_stream.record_event()

    def flush(self) -> None:
        with Span("download", "copies"):
            for buffer in self._buffers:
                if buffer.downloads:
                    buffer.finish()
            if self._sources:  # which other code may now change or free
                self._copy_stream.synchronize()
                self._sources.clear()

    def _upload_indices(self, group: Group) -> Group:
        indices = [group.positions, group.token_ids, *(group.rounds[:2] if group.rounds else ())]
        joined = self._upload(torch.cat(indices)[None], [0], torch.long, may_lock=False)[0]
        positions, token_ids, *rest = joined.split([len(each) for each in indices])
        rounds = group.rounds and Rounds(rest[0], rest[1], group.rounds.sizes)
        return Group(range(len(group.experts)), group.counts, positions, token_ids, rounds)

    def _upload(self, source: Tensor, experts: Sequence[int], dtype: torch.dtype, may_lock: bool) -> Tensor:
        """Start copying `source[experts]` to the device, as `dtype`."""
        buffer, source = self._buffers[0], source.detach()
        is_dense = source.is_contiguous() or source.mT.is_contiguous()
        if may_lock and dtype == source.dtype and is_dense and page_lock(source, self.device):
            self._sources.append(source)
            pieces = [(place, source[span]) for place, span in _runs(experts)]
        else:
            pinned = buffer.allocate(source, len(experts), dtype)
            if source.shape[1:].numel() < _THIN:
                pinned.copy_(source[experts])
            else:
                for place, span in _runs(experts):
                    pinned[place] = source[span]
            pieces = [(slice(None), pinned)]
        with self._backend.stream(self._copy_stream):
            arrived = _shaped_like(
                source, len(experts), lambda shape: torch.empty(shape, dtype=dtype, device=self.device)
            )
            buffer.uploads.append(arrived)
            for place, piece in pieces:
                arrived[place].copy_(piece, non_blocking=True)
        return arrived


class Resident:
    """Runs some frozen experts whose weights stay on the streamer's device, in their stored format.

    Their biases and adapters are streamed. The weights are copied again only if the host's have changed.
    """

    keeps_activations = False

    def __init__(self, streamer: Streamer, experts: Sequence[int]) -> None:
        self.device, self.experts, self._streamer = streamer.device, experts, streamer
        self._copies: dict[int, tuple[Hashable, Weights]] = {}  # by the weight's index in the stacks

    def __reduce__(self) -> tuple[type, tuple[Streamer, Sequence[int]]]:
        return type(self), (self._streamer, self.experts)

    def compute_dtype(self, precision: torch.dtype) -> torch.dtype:
        return precision

    def hold(self, weights: Sequence[Weights | None]) -> dict[int, Weights]:
        """Return the device's copy of each projection's weight, by its index in the stacks."""
        for index, weight in zip(itertools.count(0, _FIELDS), weights):
            assert weight is not None
            stamp = _stamp(weight.values if isinstance(weight, QuantizedTensor) else weight.detach())
            if self._copies.get(index, (None,))[0] != stamp:
                self._copies.pop(index, None)
                with Span("upload", "copies"), torch.inference_mode(False):
                    self._copies[index] = stamp, _each_tensor(weight, self._copied)
        return {index: copy for index, (_, copy) in self._copies.items()}

    def _copied(self, source: Tensor) -> Tensor:
        copy = _shaped_like(source, len(self.experts), lambda shape: source.new_empty(shape, device=self.device))
        for place, span in _runs(self.experts):
            copy[place] = source.detach()[span]
        return copy

    def stage(
        self, group: Group, stacks: Stacks, dtype: torch.dtype, sinks: Sinks = ()
    ) -> AbstractContextManager[StagedGroup]:
        spans = [span for _, span in _runs([self.experts.index(expert) for expert in group.experts])]

        def part(copy: Tensor) -> Tensor:
            return copy[spans[0]] if len(spans) == 1 else torch.cat([copy[span] for span in spans])

        present = {index: _each_tensor(copy, part) for index, copy in self.hold(stacks[::_FIELDS]).items()}
        return self._streamer.stage(group, stacks, dtype, sinks, present)

    def flush(self) -> None:
        self._streamer.flush()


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

    def allocate(self, like: Tensor, count: int, dtype: torch.dtype) -> Tensor:
        """Return a pinned tensor of shape [count, *like.shape[1:]], with the memory layout of `like`."""

        def take(shape: Sequence[int]) -> Tensor:
            size = math.prod(shape) * dtype.itemsize
            start, self._used = self._used, self._used + -(-size // _ALIGNMENT) * _ALIGNMENT
            if self._used > len(self._bytes):  # earlier views keep the old one alive
                with torch.inference_mode(False):
                    length = 1 << self._used.bit_length()  # torch pins a power of two anyway
                    self._bytes = torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True)
            return self._bytes[start : start + size].view(dtype).view(shape)

        return _shaped_like(like, count, take)


def _shaped_like(like: Tensor, count: int, allocate: Callable[[Sequence[int]], Tensor]) -> Tensor:
    """Allocate [count, *like.shape[1:]], transposed in memory if `like` is."""
    if like.ndim == 3 and like.stride(1) == 1 != like.stride(2):
        return allocate((count, like.shape[2], like.shape[1])).mT
    return allocate((count, *like.shape[1:]))


def _runs(numbers: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Cut the numbers into runs of consecutive ones. Yields the place of each among them, and what it spans."""
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        (place, first), *rest = run
        yield slice(place, place + len(rest) + 1), slice(first, first + len(rest) + 1)


def _each_tensor(weights: Weights, change: Callable[[Tensor], Tensor]) -> Weights:
    return weights.map(change) if isinstance(weights, QuantizedTensor) else change(weights)


def _stamp(tensor: Tensor) -> Hashable:
    """Return a value that changes if the tensor is replaced or written to. Nothing writes to the expert cache's."""
    return write_tracking.read_address(tensor), tensor.dtype, write_tracking.track(tensor)


def _upcast(stack: Weights | None, dtype: torch.dtype) -> Tensor | None:
    return (
        stack.dequantize(dtype) if isinstance(stack, QuantizedTensor) else stack if stack is None else stack.to(dtype)
    )
