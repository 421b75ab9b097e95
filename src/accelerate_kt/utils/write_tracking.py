"""Knowing that a tensor has not been written to, without reading it.

A tensor's version counter misses writes through `.data`, NumPy or a raw pointer. torch's copy-on-write storage sees
them all, since each must first ask for a writable pointer. With no second owner, that request copies nothing.
"""

import uuid
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

# Tensors can share a storage, so each period of tracking has its own token.
_tokens: weakref.WeakKeyDictionary[torch.UntypedStorage, uuid.UUID] = weakref.WeakKeyDictionary()


def read_address(tensor: Tensor) -> int:
    """Return `tensor.data_ptr()`, for code that only reads. `data_ptr()` itself counts as a write."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


def track(tensor: Tensor) -> Hashable | None:
    """Start tracking, and return the tensor's `stamp`. None if torch did not allocate its memory, as for a file's."""
    if stamp(tensor) is None:
        try:
            torch._lazy_clone(tensor)
        except RuntimeError:
            return None
        _tokens[tensor.untyped_storage()] = uuid.uuid4()
    return stamp(tensor)


def stamp(tensor: Tensor) -> Hashable | None:
    """Return what `track` returned, until anything asks to write. Some of torch's operations ask needlessly."""
    if not torch._C._is_cow_tensor(tensor) or (token := _tokens.get(tensor.untyped_storage())) is None:  # type: ignore[attr-defined]
        return None
    return token, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def aliases(tensor: Tensor) -> int:
    """Count the users of the storage. A NumPy array is one, and may write through a pointer that it got earlier."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
