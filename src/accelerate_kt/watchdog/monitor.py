"""The process beside each rank, which shares the rank's status with the other monitors and stops it on a fault.

A thread could not do this. It falls silent while a healthy rank holds the GIL, and the launcher's SIGTERM ends it
before it has spoken. Nor can the job's store carry the news, since it dies with the first machine's launcher.

This file is run by its path, and imports nothing of ours, because `import accelerate_kt` would import torch.
"""

import asyncio
import json
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

# In seconds.
HEARTBEAT = 0.5  # between two reports
_STARTUP_GRACE = 10  # for another monitor's first report, beyond the timeout
_CAUSE_GRACE = 2  # for news of a cause, after news of its effect
_EXIT_GRACE = 20  # for a rank that is on its way out to run its exit handlers
_BUSY_GRACE = 30  # for a rank that is busy, if the timeout is no shorter
_SIGTERM_GRACE = 10  # before SIGKILL. A handler in Python cannot run inside a collective.
_TRANSFER_TIMEOUT = 30 * 60  # torch's default. Ranks that all wait at the same point may be in one long transfer.


@dataclass
class Status:
    """What is known about one rank."""

    rank: int
    machine: str
    timeout: float  # its `kt_timeout`
    passes: int = 0  # how many forward passes it has begun
    phase: str = ""  # where it is in the last one, as words that go before its number. Empty between passes.
    error: str = ""  # with which it left its last pass. The script may have caught it.
    waiting: str = ""  # the collective in which it is blocked
    collectives: int = 0  # how many it has begun
    is_suspended: bool = False
    idle: float = 0  # seconds for which its `activity` has not changed
    fault: str = ""  # what has ended it, or is about to
    is_effect: bool = False  # whether another rank's fault would explain `fault`
    is_exiting: bool = False  # by itself, with or without a fault
    is_gone: bool = False

    @property
    def has_finished(self) -> bool:
        return self.is_exiting and not self.fault

    @property
    def activity(self) -> tuple[object, ...]:
        return self.passes, self.phase, self.error, self.waiting, self.collectives, self.is_suspended, self.is_exiting

    @property
    def name(self) -> str:
        return f"Rank {self.rank}, on {self.machine},"

    def describe(self) -> str:
        """Say where the rank is, and what it is doing."""
        place = f"{self.phase or 'after forward pass'} {self.passes}" if self.passes else "before any forward pass"
        state = "has exited" if self.is_exiting else f"waits in {self.waiting}" if self.waiting else "is busy"
        earlier = f". Before that it {self.error}" if self.error not in ("", self.fault) else ""
        return f"{place}: {self.fault or state}{earlier}"


def _reason_to_stop(ranks: Sequence[Status], timeout: float, may_hear_cause: bool) -> str:
    """Say why the job cannot go on, or return "". Time alone is no reason: others may wait for a busy rank."""
    if cause := next((each for each in ranks if each.fault and not each.is_effect), None):
        return f"{cause.name} {cause.fault}{_overview([each for each in ranks if each is not cause])}"
    if any(each.fault for each in ranks):
        has_cause = any(each.has_finished for each in ranks)
        return "" if may_hear_cause and not has_cause else _diagnosis(ranks) + _overview(ranks)
    alive = [each for each in ranks if not each.is_gone]
    if frozen := next((each for each in alive if each.is_suspended and each.idle >= timeout), None):
        return f"{frozen.name} has been suspended for {timeout:g} s (`kt_timeout`)."
    if len({(each.passes, each.phase, each.is_exiting) for each in ranks}) == 1:
        timeout = max(timeout, _TRANSFER_TIMEOUT)
    if any(each.waiting for each in alive) and all(_is_stuck(each, alive, timeout) for each in alive):
        return f"{_diagnosis(ranks)} No rank has moved for {timeout:g} s (`kt_timeout`).{_overview(ranks)}"
    return ""


def _is_stuck(rank: Status, alive: Sequence[Status], seconds: float) -> bool:
    """Whether, for `seconds`, a rank has waited, been exiting, or been missing from a pass in which another waits."""
    is_missed = rank.error and any(other.waiting and other.phase and other.passes == rank.passes for other in alive)
    return bool(rank.waiting or rank.is_exiting or is_missed) and rank.idle >= seconds and not rank.is_suspended


def _diagnosis(ranks: Sequence[Status]) -> str:
    """Name the likeliest cause when no rank has reported one."""
    if failed := next((each for each in ranks if each.error), None):
        return f"Rank {failed.rank} left a pass with an error, and the other ranks cannot go on without it."
    # A rank that was sent SIGTERM comes before those that then lost their connection to it.
    ended = min((each for each in ranks if each.fault), key=lambda each: each.is_exiting, default=None)
    fewest, most = min(ranks, key=lambda each: each.passes), max(ranks, key=lambda each: each.passes)
    if fewest.passes != most.passes and (fewest.has_finished or not ended):
        return (
            f"Rank {most.rank} runs more forward passes than rank {fewest.rank}. Experts are split between ranks, so "
            "every rank must run the same ones, in evaluation and generation too."
        )
    if finished := next((each for each in ranks if each.has_finished), None):
        return f"Rank {finished.rank} exited before the other ranks had finished."
    if ended:
        return f"{ended.name} {ended.fault}"
    return "The ranks wait for each other in different places. Every rank must make the same calls."


def _overview(ranks: Sequence[Status]) -> str:
    """Give a line to each set of ranks that are doing the same."""
    alike: dict[str, list[str]] = {}
    for each in ranks:
        alike.setdefault(each.describe(), []).append(str(each.rank))
    return "".join(f"\n  rank {', '.join(numbers)}, {doing}" for doing, numbers in alike.items())


class Monitor:
    """Watches one rank, which is its parent process. All messages are lines of JSON."""

    def __init__(self, rank: int, pid: int, launcher: int | None, machines: list[str], timeout: float) -> None:
        self.ranks = [Status(number, machine, timeout) for number, machine in enumerate(machines)]
        self.own, self.pid, self.launcher = self.ranks[rank], pid, launcher
        self.peers: dict[int, asyncio.StreamWriter] = {}
        # Time is counted in heartbeats, not read from a clock, so a job that is paused as a whole loses none.
        self.silent_for: list[float] = [-_STARTUP_GRACE] * len(machines)
        self.faulty_for = 0.0
        self.last_memory = self.reason = ""
        self.is_signaled = False
        self.changed = asyncio.Event()

    async def run(self, pipe: int, links: dict[str, int]) -> None:
        """Watch until the rank has ended. `pipe` and `links` are the sockets to it and to the other monitors."""
        # A scheduler signals every process of a job at once, and this one must outlive its rank.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            asyncio.get_running_loop().add_signal_handler(number, setattr, self, "is_signaled", True)
        readers = [asyncio.create_task(self._read_rank(*await _open(pipe)))]
        for rank, link in links.items():
            reader, self.peers[int(rank)] = await _open(link)
            readers.append(asyncio.create_task(self._read_peer(self.ranks[int(rank)], reader)))
        heartbeat = asyncio.create_task(self._heartbeat())
        while not self.reason and (self.own.fault or not self.own.is_gone):
            await self.changed.wait()
            self.changed.clear()
            self.reason = self.reason or _reason_to_stop(self.ranks, self.own.timeout, self.faulty_for < _CAUSE_GRACE)
        if self.reason:
            self._publish()
            with suppress(OSError):  # whoever read the output may be what died
                os.write(2, f"accelerate-kt: rank {self.own.rank} stops. {self.reason}\n".encode())
            await self._stop_rank()
        heartbeat.cancel()
        self._publish()
        # A socket that is closed with unread data may drop what was last sent, so the other end closes first.
        for writer in self.peers.values():
            with suppress(OSError):
                writer.write_eof()
        await asyncio.wait(readers, timeout=_CAUSE_GRACE)

    async def _read_rank(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Apply the rank's reports, answer its queries, and work out how it died once it hangs up."""
        own, dump = self.own, ""
        async for line in _lines(reader):
            try:
                report = dict(json.loads(line))
            except (ValueError, TypeError):  # faulthandler's, written from inside a signal handler
                dump += line
                continue
            self.silent_for[own.rank] = 0
            if seconds := report.pop("query", 0):
                alive = [each for each in self.ranks if not each.is_gone]
                are_stuck = all(each is own or _is_stuck(each, alive, seconds) for each in alive)
                writer.write(encode(_overview([each for each in self.ranks if each is not own]) if are_stuck else ""))
            self._update(report)
        if not (own.fault or own.is_exiting):
            if crash := dump.partition("Fatal Python error: ")[2].strip():
                own.fault = f"crashed: {crash}"
            elif dump:
                own.fault, own.is_effect = "was ended by SIGTERM.", True
            else:
                own.fault = "was killed without warning, by a signal such as the SIGKILL when memory runs out."
                own.fault += self.last_memory
        self._update({"is_gone": True})

    async def _read_peer(self, peer: Status, reader: asyncio.StreamReader) -> None:
        async for line in _lines(reader):
            status, reason = json.loads(line)
            vars(peer).update(status)
            self.silent_for[peer.rank], self.reason = 0, self.reason or reason
            if reason or peer.fault or peer.is_gone:
                self.changed.set()
        if not (peer.is_gone or peer.has_finished):
            peer.fault = peer.fault or "was killed, and so was the process that watches it."
        peer.is_gone = True
        self.peers.pop(peer.rank).close()
        self.changed.set()

    async def _heartbeat(self) -> None:
        while True:
            is_paused = all(each.is_suspended or each.is_gone for each in self.ranks)  # the whole job, by its user
            self.own.idle = 0 if is_paused else self.own.idle + HEARTBEAT
            self.faulty_for += HEARTBEAT * any(each.fault for each in self.ranks)
            for each in self.ranks:
                self.silent_for[each.rank] += HEARTBEAT
                if each is not self.own and not each.is_gone and self.silent_for[each.rank] > self.own.timeout:
                    silent = f"has not answered for {self.own.timeout:g} s (`kt_timeout`). Is its machine down?"
                    each.fault, each.is_gone, each.is_effect = "" if each.has_finished else silent, True, False
            if os.getppid() == self.pid:
                with suppress(psutil.Error):
                    self._inspect(psutil.Process(self.pid))
            self._publish()
            await asyncio.sleep(HEARTBEAT)

    def _inspect(self, process: psutil.Process) -> None:
        """Note what the rank cannot report itself."""
        self._update({"is_suspended": process.status() == psutil.STATUS_STOPPED})
        if self.silent_for[self.own.rank] > 3 * HEARTBEAT:  # it holds the GIL, which no collective does
            self._update({"waiting": ""})
        if self.launcher is not None and process.ppid() != self.launcher and not self.own.fault:
            self.own.fault = "has lost its launcher, which was killed."
        if held := process.memory_info().rss / 2**30:  # none once it is dying
            free = psutil.virtual_memory().available / 2**30
            self.last_memory = f" It last held {held:.1f} GiB, and its machine had {free:.1f} GiB free."

    def _update(self, changes: Mapping[str, object]) -> None:
        before = self.own.activity
        vars(self.own).update(changes)
        if self.own.activity != before:
            self.own.idle = 0
        if changes.keys() & {"error", "is_exiting", "is_gone"}:
            self._publish()

    def _publish(self) -> None:
        """Send the rank's status to the other monitors, and judge the job again."""
        self.changed.set()
        for writer in self.peers.values():
            if not writer.is_closing():
                with suppress(RuntimeError):  # after `write_eof`
                    writer.write(encode([vars(self.own), self.reason]))

    async def _stop_rank(self) -> None:
        own = self.own
        # Once any rank has ended, its launcher ends the rest, so first let those that are exiting finish.
        # A busy rank may be saving its work. If a scheduler has signaled the job, it also decides how long that takes.
        busy_grace = None if self.is_signaled else min(own.timeout, _BUSY_GRACE)
        await asyncio.gather(
            self._wait(_EXIT_GRACE, lambda: not any(each.is_exiting and not each.is_gone for each in self.ranks)),
            self._wait(busy_grace, lambda: own.waiting or own.fault or own.is_suspended),
        )
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        await self._wait(_SIGTERM_GRACE)
        self._signal(signal.SIGKILL)

    async def _wait(self, seconds: float | None, until: Callable[[], object] = lambda: False) -> None:
        """Wait at most `seconds` for `until` to hold, or for the rank to end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self.own.is_gone or until()):
                    await asyncio.sleep(HEARTBEAT / 10)

    def _signal(self, number: int) -> None:
        if os.getppid() == self.pid:  # else another process may have that id by now
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def encode(message: object) -> bytes:
    """Serialize a message to or from a monitor."""
    return json.dumps(message).encode() + b"\n"


async def _open(descriptor: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection(sock=socket.socket(fileno=descriptor))


async def _lines(reader: asyncio.StreamReader) -> AsyncIterator[str]:
    with suppress(OSError):
        while (line := await reader.readline()).endswith(b"\n"):
            yield line.decode(errors="replace")


if __name__ == "__main__":
    job, sockets = json.loads(sys.argv[1])
    asyncio.run(Monitor(**job).run(**sockets))
