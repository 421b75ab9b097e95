"""Ranks that `accelerate launch --use_kt` has started on GPUs, kept alive between tests. Each rank runs this file."""

import gc
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil
import torch

import simulated_cuda
from helpers.commands import ROOT
from helpers.ranks import LOOPBACK, RankPool, answer_calls, free_port


class LaunchedPool(RankPool):
    def __init__(self, size, is_stock=False, flags=()):
        super().__init__(size)
        self.is_stock, self.flags = is_stock, flags

    def _start(self):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/socket")
            listener.listen()
            listener.settimeout(1)
            self.processes = [subprocess.Popen(self._command(address), env=self._environment(folder))]
            pipes = {}
            while len(pipes) < self.size:
                assert self.processes[0].poll() is None, "the launcher has ended"
                with suppress(TimeoutError):
                    pipe = Connection(listener.accept()[0].detach())
                    pipes[pipe.recv()] = pipe
        self.pipes = [pipes[rank] for rank in range(self.size)]

    def _command(self, address):
        flags = ["--use_kt"] * (not self.is_stock) + [
            "--num_processes",
            str(self.size),
            "--main_process_port",
            str(free_port()),
            *self.flags,
        ]
        place = ["--gpu_ids", "0"] if self.size == 1 else ["--main_process_ip", "127.0.0.1"]
        return [sys.executable, "-m", "accelerate.commands.launch", *flags, *place, "-m", "helpers.launched", address]

    def _environment(self, folder):
        variables = {"HF_HOME": folder, "GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
        variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests" / "gpu"), os.environ["PYTHONPATH"]])
        if self.is_stock:
            variables["ACCELERATE_KT_DISABLE"] = "1"
        if simulated_cuda.device_count():
            variables[simulated_cuda.DEVICES] = str(self.size)
        return os.environ | variables

    def close(self):
        for pipe in self.pipes:
            with suppress(OSError):
                pipe.send_bytes(b"")
        for launcher in self.processes:
            try:
                launcher.wait(5)
            except subprocess.TimeoutExpired:
                for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                launcher.wait()
        self.processes, self.pipes = [], []


def main():
    rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if size > torch.cuda.device_count():  # NCCL lets ranks share a GPU if it takes them for different machines
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    os.environ.setdefault("ACCELERATE_KT_NUM_THREADS", "1")
    if hasattr(os, "SCHED_BATCH"):  # as in `become_rank`
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(sys.argv[1])
    pipe = Connection(connection.detach())
    pipe.send(rank)
    gc.disable()  # these imports leave little garbage
    import peft  # noqa: F401
    import transformers.trainer  # noqa: F401

    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    square = torch.ones(8, 8, device=device)
    torch.addmm(square[0], square @ square, square)  # so that cuBLAS's workspaces are in no test's peak
    gc.freeze()  # or each collection walks all that has been imported
    gc.enable()
    answer_calls(pipe)


if __name__ == "__main__":
    main()
