"""This machine's memory and NUMA nodes."""

import math
import mmap
import os
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

import accelerate_kt_doctor

_NODES = Path("/sys/devices/system/node")
_LARGE, _CACHE_LINE = 2**22, 64  # bytes
_bound_to_one_of = 1  # nodes
_spare: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size


def host_memory(with_swap: bool = False) -> float:
    """In bytes, and no more than a container allows."""
    limits = re.findall(r"container may use ([\d.]+) GiB", accelerate_kt_doctor.machine({})["Memory"])
    memory = min([psutil.virtual_memory().total, *(float(limit) * 2**30 for limit in limits)])
    return memory + with_swap * psutil.swap_memory().total


def empty_on_host(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """NumPy asks Linux for huge pages, and torch does not. A large tensor is then much quicker to fill."""
    if (size := math.prod(shape) * dtype.itemsize) < _LARGE:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return torch.frombuffer(
        room.data, dtype=dtype, count=math.prod(shape), offset=-room.ctypes.data % _CACHE_LINE
    ).view(*shape)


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


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def numa_nodes() -> list[set[int]]:
    """The CPUs that this process may use, by node."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    folders = sorted(_NODES.glob("node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    cpus = [{int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")} & os.sched_getaffinity(0) for folder in folders]
    return [node for node in cpus if node]


def bind_to_node() -> int:
    """If the ranks divide evenly between nodes. Returns how many nodes they are bound to, or 1.

    Linux puts memory beside the thread that first writes it.
    """
    global _bound_to_one_of
    nodes = numa_nodes()
    if len(nodes) < 2 or local_ranks() % len(nodes):
        return _bound_to_one_of
    own = nodes[int(os.environ.get("LOCAL_RANK", "0")) * len(nodes) // local_ranks()]
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, own)
    _bound_to_one_of = len(nodes)
    return _bound_to_one_of
