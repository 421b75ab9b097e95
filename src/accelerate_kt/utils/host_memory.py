"""Allocating large tensors in host memory, and advising Linux about their pages."""

import ctypes
import functools
import math
import mmap
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

_LARGE = 2**22  # bytes
_MADV_COLD = 20  # which Python lacks
_free_buffers: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size
_free_temporaries: deque[mmap.mmap] = deque(maxlen=6)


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


def set_inherited(address: int, size: int, is_inherited: bool) -> None:
    """Tell Linux whether a forked process gets the pages that lie wholly inside this range."""
    start, end = (address // mmap.PAGESIZE + 1) * mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and start < end:
        advice = mmap.MADV_DOFORK if is_inherited else mmap.MADV_DONTFORK
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def recycled_on_host(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate from freed buffers of this size, for a tensor of every step. Linux would clear new pages each time."""
    if (size := math.prod(shape) * dtype.itemsize) < _LARGE or sys.platform != "linux":
        return empty_on_host(shape, dtype)
    free = _free_buffers[size]
    return _lent(free.pop() if free else None, shape, dtype, free.append)


def temporary_on_host(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like `recycled_on_host`, for short-lived tensors whose size varies. Only the last few buffers are kept."""
    if (size := math.prod(shape) * dtype.itemsize) < _LARGE // 4 or sys.platform != "linux":
        return empty_on_host(shape, dtype)
    buffer = min((each for each in list(_free_temporaries) if size <= len(each) < 2 * size), key=len, default=None)
    try:
        _free_temporaries.remove(buffer)  # type: ignore[arg-type]
    except ValueError:  # there is none, or another thread has taken it
        buffer = mmap.mmap(-1, size + size // 4, flags=mmap.MAP_PRIVATE)
    return _lent(buffer, shape, dtype, _free_temporaries.append)


def temporary_beside(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Allocate a short-lived tensor with the shape and device of `like`."""
    return temporary_on_host(like.shape, dtype) if like.is_cpu else like.new_empty(like.shape, dtype=dtype)


def _lent(
    buffer: mmap.mmap | None, shape: Sequence[int], dtype: torch.dtype, give_back: Callable[[mmap.mmap], None]
) -> torch.Tensor:
    count = math.prod(shape)
    buffer = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE) if buffer is None else buffer
    with suppress(OSError):  # a kernel may have no huge pages
        buffer.madvise(mmap.MADV_HUGEPAGE)
    weakref.finalize(view := memoryview(buffer), _recycle, buffer, give_back).atexit = False
    return torch.frombuffer(view, dtype=dtype, count=count).view(*shape)


def _recycle(buffer: mmap.mmap, give_back: Callable[[mmap.mmap], None]) -> None:
    with suppress(OSError):
        buffer.madvise(mmap.MADV_FREE)  # so that Linux takes its pages if it runs short
        give_back(buffer)
