"""Reading from a rank's stack whether it waits for other ranks, and what an error means."""

import os
import traceback
from types import FrameType

import torch.distributed as dist

# A thread that gloo blocks has its innermost frame in one of these.
_BLOCKING = ("distributed_c10d", "_functional_collectives", "_fsdp_collectives", "_fsdp_param_group")
_PLUMBING = ("torch", "accelerate", "accelerate_kt", "accelerate_kt_patches", "contextlib")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
_CUT_OFF = ("connection closed", "connection reset", "broken pipe", "remote process exited")
_LONGEST = 600  # characters of an error's text


def collective_at(frame: FrameType | None) -> str:
    """The collective in which this innermost frame is, and the line that called it. Or nothing."""
    while frame is not None and _module(frame) == "torch._ops":
        frame = frame.f_back
    if frame is None or not _module(frame).startswith("torch.distributed.") or not _module(frame).endswith(_BLOCKING):
        return ""
    name = frame.f_code.co_name
    while frame.f_back is not None and _module(frame).partition(".")[0] in _PLUMBING:
        frame = frame.f_back
    return f"`{name}`, from {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def is_cut_off(error: BaseException) -> bool:
    """Whether it is what the end of another rank looks like from inside a collective."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_from_backend = isinstance(error, RuntimeError) and bool(frames and collective_at(frames[-1]))
    return isinstance(error, dist.DistNetworkError) or (is_from_backend and _says(error, _CUT_OFF))


def account_of(error: BaseException) -> str:
    """What the rank did, to follow its name."""
    text = traceback.format_exception_only(error)[0].strip()[:_LONGEST]
    return f"ran out of memory: {text}" if _is_out_of_memory(error) else f"raised {text}"


def _is_out_of_memory(error: BaseException) -> bool:
    is_from_allocator = isinstance(error, RuntimeError | OSError) and _says(error, _OUT_OF_MEMORY)
    return is_from_allocator or isinstance(error, MemoryError)


def _says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    return any(phrase in str(error).lower() for phrase in phrases)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
