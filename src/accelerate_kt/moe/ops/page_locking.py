"""Page-locks weights where they lie, so that a GPU can read them without a copy into a pinned buffer first."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accelerate_kt.utils.host_memory import set_inherited
from accelerate_kt.utils.limits import host_memory, local_ranks
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.write_tracking import read_address

SMALLEST = 2**20  # bytes
_SHARE_OF_MEMORY = 0.8  # Linux can neither swap nor move a locked page
_PORTABLE = 1  # cudaHostRegisterPortable


class _Lock(NamedTuple):
    address: int
    size: int  # 0 if the storage is not locked
    release: Callable[[], object] = lambda: None


_locked: weakref.WeakKeyDictionary[torch.UntypedStorage, _Lock] = weakref.WeakKeyDictionary()


def page_lock(tensor: Tensor, device: torch.device) -> bool:
    """Lock the tensor's whole storage for as long as that lives, if memory allows. Returns whether it is locked.

    Memory that torch did not allocate, such as a mapped file's, or that processes share, is left alone.
    """
    storage = tensor.untyped_storage()
    address, size = read_address(tensor) - int(tensor.storage_offset()) * tensor.itemsize, storage.nbytes()
    if storage in _locked and _locked[storage].address != address:  # as after `share_memory_`
        _locked.pop(storage).release()
    if storage not in _locked:
        _locked[storage] = _Lock(address, 0)
        is_own = storage.resizable() and not storage.is_shared()
        if device.type == "cuda" and size >= SMALLEST and is_own and _register(address, size, device):
            release = weakref.finalize(storage, _unregister, torch.cuda.cudart(), address, size)
            release.atexit = False
            _locked[storage] = _Lock(address, size, release)
    return _locked[storage].size == size


def _register(address: int, size: int, device: torch.device) -> bool:
    if sum(lock.size for lock in _locked.values()) + size > _SHARE_OF_MEMORY * host_memory() / local_ranks():
        return _decline("host memory is short")
    if (runtime := torch.cuda.cudart()) is None:
        return _decline("torch has no CUDA runtime")
    if error := int(runtime.cudaHostRegister(address, size, _PORTABLE)):
        with contextlib.suppress(RuntimeError):  # CUDA reports the error once more, at the next kernel
            torch.ones(1, device=device)
        return _decline(f"CUDA refuses with error {error}")
    set_inherited(address, size, False)  # or Linux would give each of a DataLoader's workers a copy of its own
    return True


def _unregister(runtime: Any, address: int, size: int) -> None:
    set_inherited(address, size, True)
    runtime.cudaHostUnregister(address)


@functools.cache
def _decline(reason: str) -> bool:
    announce(f"Some experts are not page-locked, because {reason}. Streaming copies those once more within the host.")
    return False
