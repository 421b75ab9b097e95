"""The small process beside each rank. It tells the other ranks' watchers how its rank is doing, and stops it.

A thread could not do this. It falls silent while a healthy rank holds the GIL, and the launcher's SIGTERM ends it
before it has spoken. Nor can the job's store carry the news, since it dies with the first machine's launcher.
"""

import asyncio
import json
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import psutil

from accelerate_kt.watchdog.status import BEAT, Status, is_stuck, overview, verdict

# In seconds.
_STARTING = 10  # for another watcher's first report, beyond the timeout
_SETTLING = 2  # for news of a cause, after news of its effect
_EXITING = 20  # for a rank that is on its way out to run its exit handlers
_FINISHING = 30  # for a rank that is busy, if the timeout is no shorter
_TERMINATING = 10  # between SIGTERM and SIGKILL. A handler in Python cannot run inside a collective.
_CRASH = "Fatal Python error: "
# A scheduler signals every process of a job at once, and this one must outlive its rank.
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Monitor:
    def __init__(self, rank: int, pid: int, launcher: int | None, machines: list[str], timeout: float) -> None:
        self.ranks = [Status(number, machine, timeout) for number, machine in enumerate(machines)]
        self.own, self.pid, self.launcher = self.ranks[rank], pid, launcher
        self.peers: dict[int, asyncio.StreamWriter] = {}
        # Time is counted in beats, not read from a clock, so a job that is paused as a whole loses none.
        self.silence: dict[int, float] = dict.fromkeys(range(len(machines)), -_STARTING)
        self.faulty_for = 0.0
        self.memory = ""
        self.reason = ""
        self.is_signalled = False
        self.news = asyncio.Event()

    async def run(self, line: int, links: dict[str, int]) -> None:
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, setattr, self, "is_signalled", True)
        tasks = [asyncio.create_task(self._hear_rank(*await _open(line)))]
        for rank, link in links.items():
            reader, self.peers[int(rank)] = await _open(link)
            tasks.append(asyncio.create_task(self._hear_peer(self.ranks[int(rank)], reader)))
        beating = asyncio.create_task(self._beat())
        while not self.reason and (self.own.fault or not self.own.is_gone):
            await self.news.wait()
            self.news.clear()
            self.reason = self.reason or verdict(self.ranks, self.own.timeout, self.faulty_for >= _SETTLING)
        if self.reason:
            self._tell_peers()
            with suppress(OSError):  # whoever read the output may be what died
                os.write(2, f"accelerate-kt: rank {self.own.rank} stops. {self.reason}\n".encode())
            await self._stop_rank()
        beating.cancel()
        self._tell_peers()
        # A socket that is closed with unread data may drop what was last sent, so the other end closes first.
        for writer in self.peers.values():
            with suppress(OSError):
                writer.write_eof()
        await asyncio.wait(tasks, timeout=_SETTLING)

    async def _hear_rank(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        own, signalled = self.own, ""
        async for line in _lines(reader):
            try:
                report = dict(json.loads(line))
            except (ValueError, TypeError):  # faulthandler's, written from inside a signal handler
                signalled += line
                continue
            self.silence[own.rank] = 0
            if seconds := report.pop("ask", 0):
                others = [each for each in self.ranks if each is not own]
                are_stuck = all(each.is_gone or is_stuck(each, self.ranks, seconds) for each in others)
                writer.write(_encoded(overview(others) if are_stuck else ""))
            self._update(report)
        if not (own.fault or own.is_leaving):
            own.fault, own.is_effect = self._death(signalled)
        self._update({"is_gone": True})

    def _death(self, signalled: str) -> tuple[str, bool]:
        if _CRASH in signalled:
            return f"crashed: {signalled.partition(_CRASH)[2].strip()}", False
        if signalled:
            return "was ended by SIGTERM.", True
        return f"was killed without warning, by a signal such as the SIGKILL when memory runs out.{self.memory}", False

    def _update(self, changes: dict[str, Any]) -> None:
        before = self.own.activity
        vars(self.own).update(changes)
        if self.own.activity != before:
            self.own.still = 0
        if changes.keys() & {"error", "is_leaving", "is_gone"}:
            self._tell_peers()
            self.news.set()

    async def _hear_peer(self, peer: Status, reader: asyncio.StreamReader) -> None:
        async for line in _lines(reader):
            status, reason = json.loads(line)
            vars(peer).update(status)
            self.silence[peer.rank], self.reason = 0, self.reason or reason
            if reason or peer.fault or peer.is_gone:
                self.news.set()
        if not (peer.is_gone or peer.has_finished):
            peer.fault = peer.fault or "was killed, and so was the process that watches it."
        peer.is_gone = True
        self.peers.pop(peer.rank).close()
        self.news.set()

    async def _beat(self) -> None:
        while True:
            is_paused = all(each.is_suspended or each.is_gone for each in self.ranks)  # the whole job, by its user
            self.own.still = 0 if is_paused else self.own.still + BEAT
            self.faulty_for += BEAT * any(each.fault for each in self.ranks)
            for each in self.ranks:
                self.silence[each.rank] += BEAT
                if each is not self.own and not each.is_gone and self.silence[each.rank] > self.own.timeout:
                    silent = f"has not answered for {self.own.timeout:g} s (`kt_timeout`). Is its machine down?"
                    each.fault, each.is_gone, each.is_effect = "" if each.has_finished else silent, True, False
            with suppress(psutil.Error):
                self._look_at_rank()
            self._tell_peers()
            self.news.set()
            await asyncio.sleep(BEAT)

    def _look_at_rank(self) -> None:
        if os.getppid() != self.pid:
            return
        process = psutil.Process(self.pid)
        self._update({"is_suspended": process.status() == psutil.STATUS_STOPPED})
        if self.silence[self.own.rank] > 3 * BEAT:  # it holds the GIL, which no collective does
            self._update({"waiting": ""})
        if self.launcher is not None and process.ppid() != self.launcher and not self.own.fault:
            self.own.fault = "has lost its launcher, which was killed."
        if held := process.memory_info().rss:  # none once it is dying
            free = psutil.virtual_memory().available
            self.memory = f" It last held {held / 2**30:.1f} GiB, and its machine had {free / 2**30:.1f} GiB free."

    def _tell_peers(self) -> None:
        for writer in self.peers.values():
            if not writer.is_closing():
                with suppress(RuntimeError):  # after `write_eof`
                    writer.write(_encoded([vars(self.own), self.reason]))

    async def _stop_rank(self) -> None:
        # Once any rank has ended, its launcher ends the rest.
        # A busy rank may be saving its work. If a scheduler has signalled the job, it also decides how long that takes.
        await asyncio.gather(
            self._until(lambda: not any(each.is_leaving and not each.is_gone for each in self.ranks), _EXITING),
            self._until(self._cannot_go_on, None if self.is_signalled else min(self.own.timeout, _FINISHING)),
        )
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        await self._until(lambda: False, _TERMINATING)
        self._signal(signal.SIGKILL)

    def _cannot_go_on(self) -> bool:
        return bool(self.own.waiting or self.own.fault or self.own.is_suspended)

    async def _until(self, is_done: Callable[[], bool], seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self.own.is_gone or is_done()):
                    await asyncio.sleep(BEAT / 10)

    def _signal(self, number: int) -> None:
        if os.getppid() == self.pid:  # else another process may have that id by now
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


async def _open(descriptor: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection(sock=socket.socket(fileno=descriptor))


async def _lines(reader: asyncio.StreamReader) -> AsyncIterator[str]:
    with suppress(OSError):
        while (line := await reader.readline()).endswith(b"\n"):
            yield line.decode(errors="replace")


def _encoded(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def main(arguments: str) -> None:
    given = json.loads(arguments)
    line, links = given.pop("line"), given.pop("links")
    asyncio.run(Monitor(**given).run(line, links))
