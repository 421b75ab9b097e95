"""Page-locks weights where they lie, so that a GPU can read them without a copy into a pinned buffer first."""

import contextlib
import functools
import weakref

import torch
from torch import Tensor

from accelerate_kt.utils.limits import host_memory, local_ranks
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.write_tracking import read_address

SMALLEST = 2**20  # bytes
_SHARE_OF_MEMORY = 0.8  # Linux can neither swap nor move a locked page
_PORTABLE = 1  # cudaHostRegisterPortable
_locked: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]] = weakref.WeakKeyDictionary()  # address, size


def page_lock(tensor: Tensor, device: torch.device) -> bool:
    """Lock the tensor's whole storage for as long as that lives, if memory allows. Returns whether it is locked.

    Memory that torch did not allocate, such as a mapped file's, is left alone.
    """
    storage = tensor.untyped_storage()
    address = read_address(tensor) - int(tensor.storage_offset()) * tensor.itemsize
    if storage not in _locked:
        size = storage.nbytes()
        is_suitable = device.type == "cuda" and size >= SMALLEST and storage.resizable()
        _locked[storage] = address, size if is_suitable and _register(storage, address, device) else 0
    return _locked[storage] == (address, storage.nbytes())


def _register(storage: torch.UntypedStorage, address: int, device: torch.device) -> bool:
    if sum(size for _, size in _locked.values()) + storage.nbytes() > _SHARE_OF_MEMORY * host_memory() / local_ranks():
        return _decline("host memory is short")
    if (runtime := torch.cuda.cudart()) is None:
        return _decline("torch has no CUDA runtime")
    if error := int(runtime.cudaHostRegister(address, storage.nbytes(), _PORTABLE)):
        with contextlib.suppress(RuntimeError):  # CUDA reports the error once more, at the next kernel
            torch.ones(1, device=device)
        return _decline(f"CUDA refuses with error {error}")
    weakref.finalize(storage, runtime.cudaHostUnregister, address).atexit = False
    return True


@functools.cache
def _decline(reason: str) -> bool:
    announce(f"Some experts are not page-locked, because {reason}. Streaming copies those once more within the host.")
    return False
