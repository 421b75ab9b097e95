"""A rank's side of the watchdog: starts its monitor process, and reports passes, waits and errors to it."""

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
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType, TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accelerate_kt.config import keys
from accelerate_kt.config.choice import wants_watchdog
from accelerate_kt.distributed.cpu_affinity import meet_neighbors
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.kt_kernel.wrappers import is_moe
from accelerate_kt.patches.instances import EXCEPTHOOK, WATCHED_GENERATE
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.patch import Original, activate
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.watchdog import links, monitor
from accelerate_kt.watchdog.timeouts import barrier_ranks, set_barrier_timeout

# A thread that gloo blocks has its innermost frame in one of these modules.
_BLOCKING = ("distributed_c10d", "_functional_collectives", "_fsdp_collectives", "_fsdp_param_group")
_LIBRARIES = ("torch", "accelerate", "accelerate_kt", "accelerate_kt_patches", "contextlib")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
_DISCONNECTED = ("connection closed", "connection reset", "broken pipe", "remote process exited")
_MAX_ERROR_LENGTH = 600

_watchdog: "Watchdog | None" = None
_ranks_have_met = False


def current_watchdog() -> "Watchdog | None":
    """Return this rank's watchdog, if one is running."""
    return _watchdog


def start_watchdog() -> "Watchdog | None":
    """Start the watchdog of a job with several ranks, or stop it if `kt_watchdog` is now false, and return it.

    Every rank must make the first call, and any that starts it. `PartialState()` may have started it before the
    script made the plugin that switches it off.
    """
    global _watchdog, _ranks_have_met
    if not dist.is_initialized() or dist.get_world_size() == 1 or os.name != "posix":
        return _watchdog
    is_wanted = wants_watchdog()
    if _ranks_have_met and is_wanted == (_watchdog is not None):
        return _watchdog
    require(Feature.WATCHDOG)
    if _watchdog is not None:
        _watchdog.stop()
        _watchdog = None
    else:
        _require_same_switch(is_wanted)
        _watchdog, _ranks_have_met = Watchdog(barrier_ranks()) if is_wanted else None, True
        meet_neighbors(barrier_ranks())
    set_barrier_timeout(is_wanted)
    return _watchdog


def _require_same_switch(is_on: bool) -> None:
    barrier_ranks().require_same(is_on, f"`{keys.WATCHDOG.name}`")


class Watchdog:
    """The connection to this rank's monitor, and the hooks that report to it. Every rank must create one at once."""

    def __init__(self, ranks: Ranks) -> None:
        self.timeout: float = keys.TIMEOUT.from_environment() or keys.TIMEOUT.default
        self._model_thread = threading.get_ident()
        self._passes = 0
        self._has_failed = False
        self._pipe, monitor_end = socket.socketpair()
        self._pipe.settimeout(None)
        self._monitor = _start_monitor(ranks, monitor_end, self.timeout)
        self._is_done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, name="accelerate-kt watchdog", daemon=True)
        self._sampler.start()

        # Every way to end but SIGKILL leaves word, so an end without any is that.
        self._excepthook = sys.excepthook
        EXCEPTHOOK.install(sys, self._report_uncaught)
        atexit.register(self._finish)
        activate("os_exit")
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)
        faulthandler.register(signal.SIGTERM, self._pipe.fileno(), all_threads=False, chain=True)
        self._owns_faulthandler = not faulthandler.is_enabled()
        if self._owns_faulthandler:
            faulthandler.enable(self._pipe.fileno(), all_threads=False)
        # A forked child, such as a DataLoader's worker, must neither speak for its rank nor keep the pipe open.
        os.register_at_fork(after_in_child=self._disconnect)

    def stop(self) -> None:
        """End the monitor as a clean exit would, and remove those hooks that the script has not replaced since."""
        self._finish()
        self._disconnect()
        self._monitor.wait()
        atexit.unregister(self._finish)
        if sys.excepthook == self._report_uncaught:
            EXCEPTHOOK.install(sys, self._excepthook)
        if signal.getsignal(signal.SIGTERM) is self._sigterm_handler:
            faulthandler.unregister(signal.SIGTERM)
        if self._owns_faulthandler:
            faulthandler.disable()

    def report(self, **changes: object) -> None:
        """Send changes to this rank's `Status`. It is one write and takes no lock, which a fork could copy held."""
        with suppress(OSError):
            os.write(self._pipe.fileno(), monitor.encode(changes))

    def report_exit(self, fault: str = "", is_effect: bool = False) -> None:
        """Say that the rank is about to end, with a `fault` or cleanly. Only the first fault counts."""
        if fault and not self._has_failed:
            self._has_failed = True
            self.report(is_exiting=True, fault=fault, is_effect=is_effect)
        else:
            self.report(is_exiting=True, waiting="")

    def set_timeout(self, seconds: float) -> None:
        """Change `kt_timeout`."""
        self.timeout = seconds
        self.report(timeout=seconds)

    def stuck_ranks(self, seconds: float) -> str:
        """Describe the other ranks if none has been able to move for `seconds`. Otherwise return ""."""
        self.report(query=seconds)
        with self._pipe.makefile("rb") as replies:
            return json.loads(replies.readline())

    def begin_pass(self, phase: str) -> None:
        """Count a forward pass, and wait until every rank has come to it."""
        self._model_thread, self._passes = threading.get_ident(), self._passes + 1
        self.report(passes=self._passes, phase="at the start of forward pass")
        dist.barrier(barrier_ranks().group)
        self.report(phase=phase, error="")

    def end_pass(self, error: BaseException | None, phase: str = "") -> None:
        """Report that the rank has left a pass, and with which error, since the script may catch that."""
        if error is None:
            self.report(phase=phase)
        elif not _is_disconnect(error):
            self.report(phase=phase, error=_describe(error))

    def _sample(self) -> None:
        while not self._is_done.wait(monitor.HEARTBEAT):
            with suppress(MemoryError):
                self.report(waiting=_collective_at(_frame_of(self._model_thread)), collectives=_count_collectives())

    def _report_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            self._excepthook(kind, error, trace)
        finally:
            if trace is not None and trace.tb_frame.f_back is None:  # debuggers pass handled errors here too
                self.report_exit(_describe(error), is_effect=_is_disconnect(error))

    def _finish(self) -> None:
        self._is_done.set()
        self._sampler.join()  # a daemon thread that is inside torch as Python ends aborts the process
        self.report_exit()

    def _disconnect(self) -> None:
        """Close the pipe, but keep its descriptor valid, since `faulthandler` may still write there."""
        self._is_done = threading.Event()
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._pipe.fileno(), inheritable=False)


def _start_monitor(ranks: Ranks, pipe: socket.socket, timeout: float) -> "subprocess.Popen[bytes]":
    launcher = os.getppid() if dist.is_torchelastic_launched() else None
    machines = ranks.all_gather(socket.gethostname())
    job = {"rank": ranks.rank, "pid": os.getpid(), "launcher": launcher, "machines": machines, "timeout": timeout}
    peers = links.connect(ranks)
    sockets = {"pipe": pipe.fileno(), "links": {rank: link.fileno() for rank, link in peers.items()}}
    process = subprocess.Popen(
        [sys.executable, "-P", monitor.__file__, json.dumps([job, sockets])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[each.fileno() for each in (pipe, *peers.values())],
        start_new_session=True,  # torchrun signals a rank's whole process group
    )
    for each in (pipe, *peers.values()):
        each.close()
    return process


def watch_passes(root: nn.Module) -> None:
    """Make the ranks meet before each forward pass of a model with experts, and report its passes to the watchdog.

    Call it last, so that they meet before FSDP2 gathers. They meet with the watchdog off too, because gloo aborts, or
    mixes up data, if their collectives differ.
    """
    if not (_ranks_have_met and is_moe(root)):
        return
    _require_same_switch(_watchdog is not None)  # a rank stops its watchdog without asking the others
    # Not as decorators, which would make `import accelerate` load Dynamo.
    before, after = torch.compiler.disable(_before_forward), torch.compiler.disable(_after_forward)
    # Under PEFT, `generate` calls an inner model.
    for module in {root, *(each for each in root.modules() if hasattr(type(each), "generate") and is_moe(each))}:
        module.register_forward_pre_hook(before, prepend=True)
        module.register_forward_hook(after, always_call=True)
    if _watchdog is not None:
        activate("torch.autograd")
        if callable(generate := getattr(root, "generate", None)):
            WATCHED_GENERATE.install(root, functools.wraps(generate)(functools.partial(_generate, generate)))


def _begin_pass(phase: str) -> None:
    if _watchdog is None:
        dist.barrier(barrier_ranks().group)
    else:
        _watchdog.begin_pass(phase)


def _before_forward(module: nn.Module, args: object) -> None:
    _begin_pass("in forward pass")


def _after_forward(module: nn.Module, args: object, output: object) -> None:
    if _watchdog is not None:
        _watchdog.end_pass(sys.exception() if output is None else None)


def _generate(original: Original, *args: Any, **kwargs: Any) -> object:
    _begin_pass("")
    return original(*args, **kwargs)


@contextmanager
def reporting_failures(ranks: Ranks) -> Iterator[None]:
    """Run a save under `ranks.failing_together()`, and report its error to the watchdog too.

    A save runs the script's own hooks, whose collectives may keep the other ranks from ever hearing of the error.
    """
    try:
        with ranks.failing_together():
            try:
                yield
            except Exception as error:
                if _watchdog is not None:
                    _watchdog.end_pass(error, "in a failed save after forward pass")
                raise
    finally:
        if _watchdog is not None:
            _watchdog.report(phase="", error="")


def _frame_of(thread: int) -> FrameType | None:
    pauses_gc = sys.version_info < (3, 12) and gc.isenabled()  # there, a collection inside this call can deadlock
    if pauses_gc:
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if pauses_gc:
            gc.enable()


def _collective_at(frame: FrameType | None) -> str:
    """Name the collective that an innermost frame is in, and the script's line that called it. Otherwise return ""."""
    while frame is not None and _module(frame) == "torch._ops":
        frame = frame.f_back
    if frame is None or not _module(frame).startswith("torch.distributed.") or not _module(frame).endswith(_BLOCKING):
        return ""
    name = frame.f_code.co_name
    while frame.f_back is not None and _module(frame).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"`{name}`, from {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _count_collectives() -> int:
    """Count the collectives that this rank has begun, which tells a loop of them from one that never ends."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError):  # a backend that does not count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def _is_disconnect(error: BaseException) -> bool:
    """Whether an error is what the end of another rank looks like from inside a collective."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_from_backend = isinstance(error, RuntimeError) and bool(frames and _collective_at(frames[-1]))
    return isinstance(error, dist.DistNetworkError) or (is_from_backend and _mentions(error, _DISCONNECTED))


def _describe(error: BaseException) -> str:
    """Put an error into words that follow a rank's name."""
    text = traceback.format_exception_only(error)[0].strip()[:_MAX_ERROR_LENGTH]
    is_from_allocator = isinstance(error, RuntimeError | OSError) and _mentions(error, _OUT_OF_MEMORY)
    return f"ran out of memory: {text}" if is_from_allocator or isinstance(error, MemoryError) else f"raised {text}"


def _mentions(error: BaseException, phrases: tuple[str, ...]) -> bool:
    return any(phrase in str(error).lower() for phrase in phrases)
