"""Real gloo ranks on 127.0.0.1, kept alive between tests because starting one takes seconds."""

import gc
import logging
import multiprocessing
import os
import pickle
import random
import socket
import time
import traceback
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait

import psutil
import torch
from accelerate.state import AcceleratorState, GradientState

from accelerate_kt.patching.patch import activate

TIMEOUT = 300  # seconds, with starting the ranks, which takes over a minute on two busy cores
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def free_port():
    """Return a free port below the ephemeral range, in which another job could get it before a rank listens."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(10_000, 29_000)))
            return port


def reset_accelerate(environment):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)


@contextmanager
def heard():
    """Collect the messages that accelerate-kt logs in this process."""
    said, handler, logger = [], logging.Handler(), logging.getLogger("accelerate_kt")
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield said
    finally:
        logger.removeHandler(handler)


def become_rank(rank, size, port):
    """Set this process up as a launcher would for one CPU rank, without making a process group."""
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME=LOOPBACK,
        OMP_NUM_THREADS="1",
        ACCELERATE_USE_CPU="true",
    )
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # Or gloo's socket thread displaces the thread that holds its lock, and spins until that one runs again.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def join_job(rank, size, port):
    become_rank(rank, size, port)
    activate("torch.gloo")  # as an Accelerator would, had it made the group
    torch.distributed.init_process_group("gloo")


def _serve(rank, size, port, pipe):
    gc.freeze()  # or each collection walks all that has been imported
    join_job(rank, size, port)
    answer_calls(pipe)


def answer_calls(pipe):
    """Run each function that arrives on `pipe` and send back its result or traceback, until an empty message."""
    environment = dict(os.environ)
    while call := pipe.recv_bytes():
        function, args, kwargs = pickle.loads(call)
        try:
            reply = True, function(*args, **kwargs)
        except BaseException:
            reply = False, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(reply))
        reset_accelerate(environment)


class ThisProcess:
    """A `RankPool` of one rank, which is the calling process."""

    def run(self, function, *args, **kwargs):
        environment = dict(os.environ)
        try:
            return [function(*args, **kwargs)]
        finally:
            reset_accelerate(environment)

    def close(self):
        pass

    close_if_crowded = close


class RankPool:
    """Ranks that start on first use, and restart after a call that leaves some of them stuck."""

    def __init__(self, size):
        self.size, self.processes, self.pipes = size, [], []

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank, and return the results in rank order."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        replies = {}
        try:
            self._collect(replies)
        finally:
            if len(replies) < self.size:
                self.close()  # the others are stuck in a collective
        for rank, (succeeded, result) in replies.items():
            assert succeeded, f"rank {rank} failed:\n{result}"
        assert len(replies) == self.size, f"only ranks {list(replies)} returned"
        return [replies[rank][1] for rank in range(self.size)]

    def close(self):
        for pipe in self.pipes:
            with suppress(OSError):
                pipe.send_bytes(b"")  # a rank that is killed would be reported as a fault
        for process in self.processes:
            process.join(2)
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def close_if_crowded(self):
        """Start anew once tests have left many process groups behind. Each wakes a thread 100 times a second."""
        if self.processes and self.processes[0].is_alive() and psutil.Process(self.processes[0].pid).num_threads() > 40:
            self.close()

    def _start(self):
        context, port = multiprocessing.get_context("forkserver"), free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, port, theirs), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def _collect(self, replies):
        deadline = time.monotonic() + TIMEOUT
        while waiting := [pipe for rank, pipe in enumerate(self.pipes) if rank not in replies]:
            if not (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
                return
            for pipe in ready:
                succeeded, _ = replies[self.pipes.index(pipe)] = pickle.loads(pipe.recv_bytes())
                if not succeeded:
                    deadline = time.monotonic() + 2
