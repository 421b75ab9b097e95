"""Counting a model's forward passes, and noting an error in a pass even if the script catches it."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accelerate_kt.experts.registry import hosted_layers, kernel_wrappers
from accelerate_kt.faults.frames import account_of, is_cut_off
from accelerate_kt.faults.patience import gate
from accelerate_kt.faults.watch import current_watch
from accelerate_kt.patching.patch import apply, around, patches_in
from accelerate_kt.ranks import Ranks

Original = Callable[..., Any]


def watch_passes(root: nn.Module) -> None:
    """Call it last, so that ranks meet before FSDP2 gathers. gloo aborts, or mixes up data, if collectives differ."""
    if current_watch() is None or not _has_experts(root):
        return
    # Under PEFT, `generate` calls an inner model.
    for module in {root, *(each for each in root.modules() if hasattr(type(each), "generate") and _has_experts(each))}:
        module.register_forward_pre_hook(_enter_forward, prepend=True)
        module.register_forward_hook(_leave_forward, always_call=True)
    if hasattr(root, "generate"):
        vars(root)["generate"] = functools.wraps(root.generate)(functools.partial(_generate, root.generate))  # type: ignore[arg-type]
    _patch_backward()


def _has_experts(module: nn.Module) -> bool:
    return bool(hosted_layers(module) or kernel_wrappers(module))


def _meet(then_inside: str) -> None:
    watch = current_watch()
    assert watch is not None
    watch.thread, watch.passes = threading.get_ident(), watch.passes + 1
    watch.report(passes=watch.passes, inside="at the start of forward pass")
    dist.barrier(gate().group)
    watch.report(inside=then_inside, error="")


def _leave(error: BaseException | None) -> None:
    watch = current_watch()
    assert watch is not None
    if error is None:
        watch.report(inside="")
    elif not is_cut_off(error):
        watch.report(inside="", error=account_of(error))


@torch.compiler.disable
def _enter_forward(module: nn.Module, args: Any) -> None:
    _meet("in forward pass")


@torch.compiler.disable
def _leave_forward(module: nn.Module, args: Any, output: Any) -> None:
    _leave(sys.exception() if output is None else None)


def _generate(original: Original, *args: Any, **kwargs: Any) -> Any:
    _meet("")
    return original(*args, **kwargs)


@contextmanager
def failing_in_sight(ranks: Ranks) -> Iterator[None]:
    """`failing_together` around a script's own code, whose collectives may keep the other ranks from coming."""
    watch = current_watch()
    try:
        with ranks.failing_together():
            try:
                yield
            except Exception as error:
                if watch is not None and not is_cut_off(error):
                    watch.report(inside="in a failed save after forward pass", error=account_of(error))
                raise
    finally:
        if watch is not None:
            watch.report(inside="", error="")


@functools.cache
def _patch_backward() -> None:
    apply(patches_in(sys.modules[__name__]), aliases_in="torch.autograd")


@around(
    torch.autograd,
    "backward",
    why="If a script catches an error from it on one rank, the other ranks wait, and must be told why.",
    until="Never.",
)
def backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    watch = current_watch()
    if watch is None or torch._C._current_graph_task_id() != -1:  # reentrant checkpointing nests it
        return original(*args, **kwargs)
    watch.report(inside="in the backward pass after forward pass")
    try:
        result = original(*args, **kwargs)
    except Exception as error:
        _leave(error)
        raise
    _leave(None)
    return result
