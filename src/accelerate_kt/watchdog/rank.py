"""A rank's side of the watch: starting its watcher, and telling it what the rank is doing.

Counting a model's forward passes, and noting an error in a pass even if the script catches it.
"""

import atexit
import faulthandler
import functools
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accelerate_kt.config.keys import TIMEOUT
from accelerate_kt.distributed.cpu_affinity import meet_neighbors
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.kt_kernel.wrappers import kernel_wrappers
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.patch import apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.watchdog.frames import account_of, collective_at, is_cut_off
from accelerate_kt.watchdog.links import connect
from accelerate_kt.watchdog.status import BEAT
from accelerate_kt.watchdog.timeouts import gate


class Watchdog:
    def __init__(self) -> None:
        self.timeout: float = TIMEOUT.from_environment() or TIMEOUT.default
        self.thread = threading.get_ident()  # the one that runs the model
        self.passes = 0
        self._has_failed = False
        self._line, theirs = socket.socketpair()
        self._line.settimeout(None)
        self._watcher = _start_watcher(theirs, self.timeout)
        self._is_done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, name="accelerate-kt watch", daemon=True)
        self._sampler.start()
        self._report_endings()

    def report(self, **changes: Any) -> None:
        """Changes to this rank's `Status`. One write, so that threads need no lock, which a fork could copy held."""
        with suppress(OSError):
            os.write(self._line.fileno(), json.dumps(changes).encode() + b"\n")

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self.report(timeout=seconds)

    def others_stuck(self, seconds: float) -> str:
        """Where the other ranks are, if none has been able to move for so long."""
        self.report(ask=seconds)
        with self._line.makefile("rb") as replies:
            return json.loads(replies.readline())

    def fail(self, fault: str, is_effect: bool = False) -> None:
        if not self._has_failed:
            self._has_failed = True
            self.report(fault=fault, is_effect=is_effect, is_leaving=True)

    def _sample(self) -> None:
        while not self._is_done.wait(BEAT):
            with suppress(MemoryError):
                self.report(waiting=collective_at(_frame_of(self.thread)), collectives=_collectives())

    def _report_endings(self) -> None:
        """Every way to end but SIGKILL leaves word, so an end without any is that."""
        previous = sys.excepthook

        def report_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            try:
                previous(kind, error, trace)
            finally:
                if trace is not None and trace.tb_frame.f_back is None:  # debuggers pass handled errors here too
                    self.fail(account_of(error), is_effect=is_cut_off(error))

        sys.excepthook = report_error
        atexit.register(self._leave)
        apply_module(__name__, aliases_in="os", feature=Feature.WATCHDOG)
        faulthandler.register(signal.SIGTERM, self._line.fileno(), all_threads=False, chain=True)
        if not faulthandler.is_enabled():
            faulthandler.enable(self._line.fileno(), all_threads=False)
        os.register_at_fork(after_in_child=self._mute)

    def _leave(self) -> None:
        self._is_done.set()
        self._sampler.join()  # a daemon thread that is inside torch as Python ends aborts the process
        self.report(is_leaving=True, waiting="")

    def _mute(self) -> None:
        """A forked child, such as a DataLoader's worker, must neither speak for its rank nor keep the line open."""
        self._is_done = threading.Event()
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._line.fileno(), inheritable=False)


_watch: Watchdog | None = None


def current_watchdog() -> Watchdog | None:
    return _watch


def start_watchdog() -> Watchdog | None:
    """Collective on its first call, if there are several ranks. The watch lasts as long as the process."""
    global _watch
    if _watch is None and dist.is_initialized() and dist.get_world_size() > 1 and os.name == "posix":
        require(Feature.WATCHDOG)
        _watch = Watchdog()
        meet_neighbors(gate())
    return _watch


@around(os, "_exit", why="`multiprocessing` ends a rank with it, which would look like a SIGKILL.", until="Never.")
def exit_at_once(original: Callable[[int], None], status: int) -> None:
    if _watch is not None:
        if status:
            _watch.fail(f"exited with status {status}.")
        _watch.report(is_leaving=True, waiting="")
    original(status)


def _start_watcher(line: socket.socket, timeout: float) -> "subprocess.Popen[bytes]":
    ranks = gate()
    machines = ranks.all_gather(socket.gethostname())
    links = connect(ranks)
    arguments = {
        "rank": ranks.rank,
        "pid": os.getpid(),
        "launcher": os.getppid() if dist.is_torchelastic_launched() else None,
        "machines": machines,
        "timeout": timeout,
        "line": line.fileno(),
        "links": {rank: link.fileno() for rank, link in links.items()},
    }
    watcher = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("__main__.py"), json.dumps(arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[each.fileno() for each in (line, *links.values())],
        start_new_session=True,  # torchrun signals a rank's whole process group
    )
    for each in (line, *links.values()):
        each.close()
    return watcher


def _frame_of(thread: int) -> FrameType | None:
    pauses = sys.version_info < (3, 12) and gc.isenabled()  # there, a collection inside this call can deadlock
    if pauses:
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if pauses:
            gc.enable()


def _collectives() -> int:
    """How many this rank has begun, which tells a loop of collectives from one that never ends."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError):  # a backend that does not count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


Original = Callable[..., Any]


def watch_passes(root: nn.Module) -> None:
    """Call it last, so that ranks meet before FSDP2 gathers. gloo aborts, or mixes up data, if collectives differ."""
    if current_watchdog() is None or not _has_experts(root):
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
    watch = current_watchdog()
    assert watch is not None
    watch.thread, watch.passes = threading.get_ident(), watch.passes + 1
    watch.report(passes=watch.passes, inside="at the start of forward pass")
    dist.barrier(gate().group)
    watch.report(inside=then_inside, error="")


def _leave(error: BaseException | None) -> None:
    watch = current_watchdog()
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
def reporting_failures(ranks: Ranks) -> Iterator[None]:
    """`failing_together` around a script's own code, whose collectives may keep the other ranks from coming."""
    watch = current_watchdog()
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
    apply_module(__name__, aliases_in="torch.autograd")


@around(
    torch.autograd,
    "backward",
    why="If a script catches an error from it on one rank, the other ranks wait, and must be told why.",
    until="Never.",
)
def backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    watch = current_watchdog()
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
