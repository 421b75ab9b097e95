"""Allocating large tensors in host memory."""

import ctypes
import functools
import math
import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import torch

_LARGE = 2**22  # bytes
_spare: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size


def empty_on_host(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty` on huge pages, for which torch does not ask. A large tensor is then much quicker to fill."""
    result = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    if result.nbytes >= _LARGE and sys.platform == "linux":
        skipped = -result.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(result.data_ptr() + skipped), ctypes.c_size_t(result.nbytes - skipped)
        _libc().madvise(start, size, mmap.MADV_HUGEPAGE)
    return result


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def empty_beside(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of the same shape, and on the same device."""
    return empty_on_host(like.shape, dtype) if like.is_cpu else like.new_empty(like.shape, dtype=dtype)


def recycled_on_host(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """For a size that comes again at every step. Linux would otherwise clear each of its pages every time."""
    if (size := math.prod(shape) * dtype.itemsize) < _LARGE or sys.platform != "linux":
        return empty_on_host(shape, dtype)
    room = _spare[size].pop() if _spare[size] else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may have no huge pages
        room.madvise(mmap.MADV_HUGEPAGE)
    weakref.finalize(lent := memoryview(room), _take_back, room).atexit = False
    return torch.frombuffer(lent, dtype=dtype).view(*shape)


def _take_back(room: mmap.mmap) -> None:
    with suppress(OSError):
        room.madvise(mmap.MADV_FREE)  # so that Linux takes its pages if it runs short
        _spare[len(room)].append(room)
