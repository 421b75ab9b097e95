"""Allocating large tensors in host memory, and advising Linux about their pages."""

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
_MADV_COLD = 20  # which Python lacks
_free_buffers: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size


def empty_on_host(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate as `torch.empty` does, but on huge pages, which make a large tensor much quicker to fill."""
    result = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    if result.nbytes >= _LARGE and sys.platform == "linux":
        skipped = -result.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(result.data_ptr() + skipped), ctypes.c_size_t(result.nbytes - skipped)
        _libc().madvise(start, size, mmap.MADV_HUGEPAGE)
    return result


def reclaim_first(address: int, size: int) -> None:
    """Tell Linux to take these pages before others if it runs short. Their values are kept."""
    if sys.platform == "linux":
        skipped = address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(address - skipped), ctypes.c_size_t(size + skipped), _MADV_COLD)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def empty_beside(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Allocate a tensor with the shape and device of `like`, on huge pages if that is the host."""
    return empty_on_host(like.shape, dtype) if like.is_cpu else like.new_empty(like.shape, dtype=dtype)


def recycled_on_host(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate from freed buffers of this size, for a tensor of every step. Linux would clear new pages each time."""
    if (size := math.prod(shape) * dtype.itemsize) < _LARGE or sys.platform != "linux":
        return empty_on_host(shape, dtype)
    buffer = _free_buffers[size].pop() if _free_buffers[size] else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may have no huge pages
        buffer.madvise(mmap.MADV_HUGEPAGE)
    weakref.finalize(view := memoryview(buffer), _recycle, buffer).atexit = False
    return torch.frombuffer(view, dtype=dtype).view(*shape)


def _recycle(buffer: mmap.mmap) -> None:
    with suppress(OSError):
        buffer.madvise(mmap.MADV_FREE)  # so that Linux takes its pages if it runs short
        _free_buffers[len(buffer)].append(buffer)
