"""What the simulated devices of this process have done: bytes held, copies, waits and kernels."""

import collections
import contextlib
import ctypes
import sys
from typing import NamedTuple

from simulated_cuda.library import library


class Counters(NamedTuple):
    allocated: int
    peak: int
    h2d_bytes: int
    h2d_copies: int
    d2h_bytes: int
    d2h_copies: int
    syncs: int  # times that the host has waited
    pinned: int
    kernels: int
    cap: int  # the memory limit in bytes, or 0 for none


def counters():
    return Counters(*map(library().sim_get, range(len(Counters._fields))))


def set_counter(name, value):
    library().sim_set(Counters._fields.index(name), ctypes.c_int64(value))


@contextlib.contextmanager
def trace():
    """Yields a mapping from (copy or wait, the innermost Python line outside torch) to [count, bytes]."""
    seen = collections.defaultdict(lambda: [0, 0])

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)
    def listener(event, size):
        frame = sys._getframe().f_back
        while frame and "/torch/" in frame.f_code.co_filename:
            frame = frame.f_back
        entry = seen[event.decode(), f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "autograd thread"]
        entry[0] += 1
        entry[1] += size

    library().sim_listen(listener)
    try:
        yield seen
    finally:
        library().sim_listen(None)
