"""A rank's side of the watch: starting its watcher, and telling it what the rank is doing."""

import atexit
import faulthandler
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import torch.distributed as dist

from accelerate_kt.config.keys import TIMEOUT
from accelerate_kt.cores import meet_neighbours
from accelerate_kt.faults.frames import account_of, collective_at, is_cut_off
from accelerate_kt.faults.links import connect
from accelerate_kt.faults.patience import gate
from accelerate_kt.faults.status import BEAT
from accelerate_kt.patching.names import require
from accelerate_kt.patching.patch import apply, around, patches_in
from accelerate_kt.patching.record import Feature


class Watch:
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
        apply(patches_in(sys.modules[__name__]), aliases_in="os", feature=Feature.WATCHDOG)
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


_watch: Watch | None = None


def current_watch() -> Watch | None:
    return _watch


def start_watch() -> Watch | None:
    """Collective on its first call, if there are several ranks. The watch lasts as long as the process."""
    global _watch
    if _watch is None and dist.is_initialized() and dist.get_world_size() > 1 and os.name == "posix":
        require(Feature.WATCHDOG)
        _watch = Watch()
        meet_neighbours(gate())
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
    machines = ranks.share(socket.gethostname())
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
