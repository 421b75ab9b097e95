"""Run a measurement in fresh processes, which form one job on this machine."""

import os
import re
import socket
from pathlib import Path

import torch
import torch.multiprocessing as mp
from transformers.utils import logging


def on_ranks(size, measure, *settings):
    """Run `measure(*settings)` on `size` ranks, and return their results in the order in which they finish."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    results = mp.get_context("spawn").SimpleQueue()
    mp.spawn(_serve, (size, port, results, measure, settings), size)
    return [results.get() for _ in range(size)]


def resident(field):
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text("utf-8"))[0])


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def _serve(rank, size, port, results, measure, settings):
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    if size > 1:
        job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        job["LOCAL_WORLD_SIZE"] = size  # or each rank would take every core
        os.environ.update({name: str(value) for name, value in job.items()}, OMP_NUM_THREADS="1")
    results.put(measure(*settings))
