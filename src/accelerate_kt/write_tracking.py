"""Knowing that a tensor has not been written to, without reading it.

A tensor's version counter misses writes through `.data`, NumPy or a raw pointer. torch's copy-on-write storage sees
them all, since each must first ask for a writable pointer. With no second owner, that request copies nothing.
"""

from contextlib import suppress

import torch
from torch import Tensor


def read_address(tensor: Tensor) -> int:
    """`tensor.data_ptr()` for code that only reads. `data_ptr()` itself counts as a write."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


def track(tensor: Tensor) -> None:
    """Start watching the tensor's storage. Memory that torch did not allocate, such as a mapped file, cannot be."""
    with suppress(RuntimeError):
        torch._lazy_clone(tensor)


def is_untouched(tensor: Tensor) -> bool:
    """Whether nothing has asked to write to the storage since `track`. Some of torch's operations ask needlessly."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def aliases(tensor: Tensor) -> int:
    """Count the users of the storage. A NumPy array is one, and may write through a pointer that it got earlier."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
