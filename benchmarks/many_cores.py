"""Simulate how busy many threads would be in the kernel, under Granite's routing of real text.

The kernel cuts its tasks for that many threads, and one thread runs and times them. They are then dealt out as
`run` in tasks.h deals them. Memory that the threads compete for, and the cost of starting them, are left out.
"""

import ctypes
import heapq
import time
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from accelerate import Accelerator

import granite
from accelerate_kt import KTransformersPlugin
from accelerate_kt.kernels.build import library

EVERY, REPEATS, MOST_TASKS = 6, 3, 2**22


class Replay(NamedTuple):
    busy: float  # the share of the threads' time in the kernel that they spend on tasks
    outside: float  # the share of one thread's time for a layer that is in no task


def span_of(tasks, threads):
    """Return the time until the last thread has finished. Far from the end, a thread reserves its next task early."""
    ready, taken, end = [(0, -1)] * threads, 0, 0
    while ready:
        now, index = heapq.heappop(ready)
        if index < 0:
            index, taken = taken, taken + 1
        if index < len(tasks):
            looks_ahead = index + 4 * threads < len(tasks)
            heapq.heappush(ready, (now + tasks[index], taken if looks_ahead else -1))
            taken, end = taken + looks_ahead, max(end, now + tasks[index])
    return end


def traced(block, states, threads):
    """Run a block forward and backward. Return its tasks' nanoseconds, with -1 after each call, and those in all."""
    entries, kernel = np.empty(MOST_TASKS, np.int64), library()
    with mock.patch("torch.get_num_threads", lambda: threads):
        kernel.start_trace()
        start = time.perf_counter_ns()
        block(states.requires_grad_()).backward(states.detach())
        whole = time.perf_counter_ns() - start
    count = kernel.stop_trace(ctypes.c_void_p(entries.ctypes.data), ctypes.c_int64(MOST_TASKS))
    block.zero_grad()
    return entries[:count], whole


def replay(threads, tokens, dtype):
    accelerator = Accelerator(cpu=True, kt_config=KTransformersPlugin(enabled=True))
    model, inputs = accelerator.prepare(granite.load(dtype)[0]), {}
    for layer in model.get_base_model().model.layers[::EVERY]:
        layer.block_sparse_moe.register_forward_pre_hook(lambda block, args: inputs.update({block: args[0]}))
    with torch.no_grad():
        model(input_ids=granite.batches(1, tokens // 512, 512)[0], logits_to_keep=1)
    torch.set_num_threads(1)
    work = spans = whole = 0
    for block, states in list(inputs.items()):
        runs, wholes = zip(*(traced(block, states, threads) for _ in range(REPEATS)), strict=True)
        entries, whole = np.min(runs, 0), whole + min(wholes)  # the least, since the machine interrupts some tasks
        for call in np.split(entries, np.flatnonzero(entries < 0)):
            tasks = call[call >= 0].tolist()
            work, spans = work + sum(tasks), spans + span_of(tasks, threads)
    return Replay(work / (threads * spans), 1 - work / whole)
