"""A stand-in for a GPU's streams, on the CPU, on which an asynchronous copy happens as late as it may.

Until then its target holds rubbish. A missing wait therefore reads rubbish, and a buffer that is used again too soon
sends the wrong bytes.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode


class Stream:
    def __init__(self):
        self.queue, self.done = [], 0

    def run(self, count):
        while self.done < count:
            self.done += 1
            self.queue[self.done - 1]()

    def record_event(self):
        return Event(self, len(self.queue))

    def wait_stream(self, other):
        """The stand-in computes at once, so what computing waits for must happen now."""
        other.run(len(other.queue))


class Event:
    def __init__(self, stream, count):
        self.synchronize = lambda: stream.run(count)


class LateDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.computing = self.current = Stream()
        self.Stream, self.copies = lambda device: Stream(), 0

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        self.current = stream
        try:
            yield
        finally:
            self.current = self.computing

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.Tensor.copy_ or not (kwargs or {}).get("non_blocking"):
            return func(*args, **kwargs or {})
        target, source = args
        self.copies += 1
        self.current.queue.append(lambda: target.copy_(source))
        return target.fill_(torch.nan if target.is_floating_point() else 0)
