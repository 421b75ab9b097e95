"""What the ranks of a job do in tests/unit/watchdog/test_faults.py. Each function is one rank's whole script."""

import atexit
import code
import ctypes
import faulthandler
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
from torch.utils.data import DataLoader

from accelerate_kt import KTransformersPlugin
from accelerate_kt.watchdog.rank import current_watchdog
from accelerate_kt.watchdog.timeouts import barrier_ranks
from helpers.models import VOCAB, build
from helpers.training import batch, make_accelerator, make_optimizer, prepared, train_plain, train_prepared

TIMEOUT = 3
SLOW = float(os.environ.get("SLOW_SECONDS", TIMEOUT + 2))
FOR_EVER = 3600


class Rank:
    """After one good step."""

    def __init__(self, **model):
        self.accelerator, self.model, self.optimizer = prepared({"kind": "grouped"} | model)
        self.number = self.accelerator.process_index
        self.step()
        self.accelerator.wait_for_everyone()

    def forward(self, ids=None):
        ids = batch(0) if ids is None else ids
        return self.model(input_ids=ids, labels=ids)["loss"]

    def step(self):
        self.accelerator.backward(self.forward())
        self.update()

    def update(self):
        self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def before_experts(self, number, action):
        """On that rank alone, in the middle of each forward pass."""
        if self.number == number:
            return self.model.layers[1].experts.register_forward_pre_hook(lambda _, args: action(args))
        return None

    def extra_forward(self, number):
        if self.number == number:
            strike()
            self.forward()


def strike(number=None, *also):
    """Notes the time of the fault."""
    Path("struck").touch()
    for pid in (*also, os.getpid()) if number else ():
        os.kill(pid, number)


def monitor():
    (child,) = psutil.Process().children()
    return child.pid


def refused_by_the_engine(args):
    strike()
    return args[0], args[1], args[2][:, :1]


def killed():
    rank = Rank()
    rank.before_experts(1, lambda _: strike(signal.SIGKILL))
    rank.step()


def killed_while_loading():
    if make_accelerator().process_index == 1:
        strike(signal.SIGKILL)
    time.sleep(FOR_EVER)


def killed_with_the_store_and_live_workers():
    rank = Rank()
    batches = iter(DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    if rank.number == 0:
        strike(signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.PyDLL(None).sleep(FOR_EVER)  # holds the GIL


def killed_with_its_monitor():
    rank = Rank()
    rank.before_experts(1, lambda _: strike(signal.SIGKILL, monitor()))
    rank.step()


def crashed():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rank = Rank()
    rank.before_experts(1, lambda _: strike(signal.SIGSEGV))
    rank.step()


def terminated():
    rank = Rank()
    rank.before_experts(1, lambda _: strike(signal.SIGTERM))
    rank.step()


def suspended():
    rank = Rank()
    rank.before_experts(1, lambda _: strike(signal.SIGSTOP))
    rank.step()


def machine_lost():
    rank = Rank()
    time.sleep(1)  # so that its monitor has been heard
    rank.before_experts(1, lambda _: strike(signal.SIGSTOP, monitor()))
    rank.step()


def out_of_memory():
    def limit(_):
        strike()
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**24, resource.RLIM_INFINITY))

    rank = Rank()
    tokens = torch.ones(1, 16).expand(2**22, 16)
    topk_ids = torch.zeros(1, 2, dtype=torch.long).expand(len(tokens), 2)
    rank.before_experts(1, lambda args: limit(args) or (tokens, topk_ids, tokens[:, :2]))
    rank.step()


def raised():
    rank = Rank()
    rank.before_experts(1, refused_by_the_engine)
    rank.step()


def caught_then_next_step():
    rank = Rank()
    rank.before_experts(1, refused_by_the_engine)
    for _ in range(2):
        with suppress(ValueError):
            rank.step()


def caught_then_busy():
    rank = Rank(kind="module_list")
    if rank.number == 1:
        rank.model.layers[1].router.register_forward_pre_hook(lambda *_: strike() or bytearray(2**62))
    with suppress(MemoryError):
        rank.step()
    time.sleep(FOR_EVER)


def caught_in_backward():
    def spoil(args):
        args[0].register_hook(lambda _: strike() or 1 / 0)

    rank = Rank()
    rank.before_experts(1, spoil)
    with suppress(ZeroDivisionError):
        rank.step()
    rank.accelerator.wait_for_everyone()


def save_hook_fails_before_a_barrier():
    def hook(*_):
        if rank.number == 0:
            strike()
            raise OSError("No space left on device")
        rank.accelerator.wait_for_everyone()

    rank = Rank()
    rank.accelerator.register_save_state_pre_hook(hook)
    rank.accelerator.save_state("state")


def extra_forward_at_a_barrier():
    rank = Rank()
    rank.extra_forward(0)
    rank.accelerator.wait_for_everyone()


def extra_forward_at_an_all_gather():
    rank = Rank()
    loss = rank.forward()
    rank.extra_forward(1)
    loss.backward()


def extra_forward_at_an_update():
    rank = Rank()
    rank.forward().backward()
    rank.extra_forward(1)
    rank.update()


def extra_forward_on_rank_0_at_a_save():
    rank = Rank()
    rank.extra_forward(0)
    rank.accelerator.save_state("state")


def extra_forward_on_rank_1_at_a_save():
    rank = Rank()
    rank.extra_forward(1)
    rank.accelerator.save_state("state")


def extra_forward_at_the_end():
    rank = Rank()
    rank.extra_forward(0)
    rank.accelerator.end_training()


def extra_forward_at_an_exit_that_hangs():
    atexit.register(time.sleep, FOR_EVER)
    Rank().extra_forward(0)


def longer_generation():
    rank = Rank(kind="qwen", mode="lora")
    strike()
    length = 2 + rank.number
    rank.model.generate(batch(0), min_new_tokens=length, max_new_tokens=length, synced_gpus=False)
    rank.accelerator.wait_for_everyone()


def slow_steps():
    rank = Rank()
    hook = rank.before_experts(1, lambda _: time.sleep(SLOW))
    rank.step()
    if hook:
        hook.remove()
    if rank.number == 0:
        time.sleep(SLOW)
    rank.step()


def held_gil():
    rank = Rank()
    if rank.number == 1:
        time.sleep(SLOW)
    rank.accelerator.wait_for_everyone()  # the last that rank 0 could report is a long wait
    if rank.number == 0:
        ctypes.PyDLL(None).sleep(int(SLOW))
    rank.step()


def slow_loading():
    accelerator = make_accelerator()
    if accelerator.process_index == 0:
        time.sleep(SLOW)
    model = build("grouped")
    accelerator.prepare(model, make_optimizer(model))


class SlowOnRank0:
    def state_dict(self):
        time.sleep(SLOW * (dist.get_rank() == 0))
        return {}

    def load_state_dict(self, _):
        self.state_dict()


def slow_save_and_load():
    rank = Rank()
    rank.accelerator.register_for_checkpointing(SlowOnRank0())
    rank.accelerator.save_state("state")
    rank.accelerator.wait_for_everyone()
    rank.accelerator.load_state("state")
    rank.step()


def late_for_a_save_and_a_barrier():
    rank = Rank()
    time.sleep(SLOW * rank.number)
    rank.accelerator.save_state("state")
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    time.sleep(2 * rank.number)
    rank.accelerator.wait_for_everyone()


def error_on_every_rank():
    rank = Rank()
    hook = rank.before_experts(rank.number, refused_by_the_engine)
    with pytest.raises(ValueError, match="one weight for each index"):
        rank.step()
    hook.remove()
    time.sleep(SLOW * rank.number)
    with torch.no_grad():
        rank.forward(torch.randint(VOCAB, (1, 3)))


def forked_children():
    rank = Rank()
    assert len(list(DataLoader(range(4), num_workers=2, multiprocessing_context="fork"))) == 4
    for target, argument in ((os._exit, 3), (signal.raise_signal, signal.SIGKILL)):
        child = multiprocessing.get_context("fork").Process(target=target, args=(argument,))
        child.start()
        child.join()
    time.sleep(1)
    rank.step()


def typo_in_a_debugger():
    rank = Rank()
    code.InteractiveInterpreter().runsource("no_such_name")
    time.sleep(1)
    rank.step()


def monitor_reaped_after_a_clean_exit():
    rank = Rank()
    if rank.number == 1:
        current_watchdog()._finish()  # the first thing at exit
        time.sleep(1)
        os.kill(monitor(), signal.SIGKILL)
    else:
        time.sleep(SLOW + TIMEOUT)


def saving_on_a_schedulers_signal():
    rank = Rank()
    time.sleep(2)  # so that its monitor has started
    os.kill(monitor(), signal.SIGTERM)
    if rank.number == 1:
        strike(signal.SIGKILL)
    time.sleep(SLOW + 2)
    print("Saved.", file=sys.stderr, flush=True)
    rank.step()


def paused_by_its_user():
    rank = Rank()
    if not os.fork():
        time.sleep(SLOW)
        os.kill(os.getppid(), signal.SIGCONT)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGSTOP)
    rank.step()


def with_switch(value):
    return Accelerator(kt_config=KTransformersPlugin(enabled=True, kt_config={"kt_watchdog": value}))


def traces_of_a_watchdog():
    """torch sets an exception hook of its own, so ours is known by its module."""
    names = sys.excepthook.__module__, *(thread.name for thread in threading.enumerate())
    handlers = faulthandler.is_enabled(), faulthandler.unregister(signal.SIGTERM)
    return [current_watchdog(), *handlers, *psutil.Process().children(), *(n for n in names if "watchdog" in n)]


def barrier_timeout():
    return barrier_ranks().group._get_backend(torch.device("cpu")).options._timeout


def train_unwatched(accelerator, timeout=dist.constants.default_pg_timeout):
    model = build("grouped")
    record = train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))
    accelerator.save_state("state")
    assert not any(traces := traces_of_a_watchdog()), traces
    assert barrier_timeout() == timeout
    torch.testing.assert_close(record.losses, train_plain(build("grouped")).losses)


def switched_off_by_a_variable():
    os.environ["ACCELERATE_KT_WATCHDOG"] = "false"
    unpatched = os._exit, torch.autograd.backward
    group = InitProcessGroupKwargs(backend="gloo", timeout=timedelta(hours=3))
    train_unwatched(Accelerator(kwargs_handlers=[group]), group.timeout)
    assert (os._exit, torch.autograd.backward) == unpatched


def switched_off_by_a_plugin_after_it_started():
    PartialState()
    assert monitor()
    train_unwatched(with_switch(False))


def switched_on_by_a_plugin():
    os.environ["ACCELERATE_KT_WATCHDOG"] = "false"
    PartialState()
    with_switch(True)
    assert monitor()
    assert barrier_timeout() == timedelta(days=1)


def ranks_disagree_on_the_switch():
    with pytest.raises(RuntimeError, match="Ranks disagree on `kt_watchdog`"):
        with_switch(os.environ["RANK"] == "0")


def ranks_disagree_after_it_started():
    os.environ["ACCELERATE_KT_TIMEOUT"] = "60"  # or, on a busy machine, the watchdog that is left stops its rank first
    accelerator = with_switch(PartialState().is_main_process)
    with pytest.raises(RuntimeError, match="Ranks disagree on `kt_watchdog`"):
        accelerator.prepare(build("grouped"))


def exits_at_different_times():
    rank = Rank()
    if rank.number == 1:
        os._exit(0)
    rank.accelerator.end_training()
    time.sleep(SLOW * (rank.number == 2))
