"""Real faults in real ranks. `make test-faults` runs every case, and `make test` those that are marked quick."""

import gc
import json
import os
import random
import re
import sys
from typing import NamedTuple

import psutil
import pytest
import torch

from helpers.commands import ROOT, run
from helpers.models import VOCAB, build
from helpers.training import make_accelerator, make_optimizer

pytestmark = pytest.mark.commands
EVERY_CASE = bool(os.environ.get("ALL_FAULTS"))
KILLED = r"was killed without warning.*memory runs out"
REFUSED = r"raised ValueError: `layers\.1\.experts` got 60 tokens"


class Case(NamedTuple):
    message: str = ""  # none for a healthy job
    is_quick: bool = False
    size: int = 2


def more_passes(rank):
    return rf"Rank {rank} runs more forward passes than rank {1 - rank}\."


# Each is named after its function in helpers/mishaps.py. The slowest come first.
CASES = {
    "killed_with_the_store_and_live_workers": Case(rf"Rank 0, on \S+, {KILLED}", is_quick=True),
    "slow_save_and_load": Case(is_quick=True),
    "held_gil": Case(is_quick=True),
    "slow_steps": Case(),
    "slow_loading": Case(),
    "late_for_a_save_and_a_barrier": Case(is_quick=True),
    "error_on_every_rank": Case(),
    "forked_children": Case(),
    "paused_by_its_user": Case(),
    "typo_in_a_debugger": Case(),
    "monitor_reaped_after_a_clean_exit": Case(),
    "exits_at_different_times": Case(is_quick=True, size=3),
    "switched_off_by_a_variable": Case(is_quick=True),
    "switched_off_by_a_plugin_after_it_started": Case(is_quick=True),
    "switched_on_by_a_plugin": Case(),
    "ranks_disagree_on_the_switch": Case(is_quick=True),
    "ranks_disagree_after_it_started": Case(),
    "killed": Case(rf"Rank 1, on \S+, {KILLED}", size=3),
    "killed_while_loading": Case(rf"Rank 1, on \S+, {KILLED}"),
    "killed_with_its_monitor": Case(r"Rank 1, on \S+, was killed"),
    "saving_on_a_schedulers_signal": Case(r"Rank 1, on \S+, was killed"),
    "crashed": Case(r"Rank 1, on \S+, crashed: Segmentation fault.*mishaps\.py"),
    "terminated": Case(r"Rank 1, on \S+, was ended by SIGTERM"),
    "suspended": Case(r"Rank 1, on \S+, has been suspended for 3 s"),
    "machine_lost": Case(r"Rank 1, on \S+, has not answered for 3 s", is_quick=True),
    "out_of_memory": Case(r"Rank 1, on \S+, ran out of memory", is_quick=True),
    "raised": Case(rf"Rank 1, on \S+, {REFUSED}"),
    "caught_then_next_step": Case(rf"Rank 1 left a pass with an error.*{REFUSED}", is_quick=True),
    "caught_then_busy": Case(r"Rank 1 left a pass with an error.*ran out of memory: MemoryError"),
    "caught_in_backward": Case(r"Rank 1 left a pass with an error.*raised ZeroDivisionError"),
    "save_hook_fails_before_a_barrier": Case(r"Rank 0 left a pass with an error.*No space left"),
    "extra_forward_at_a_barrier": Case(more_passes(0) + r".*waits in `barrier`, from mishaps\.py", is_quick=True),
    "extra_forward_at_an_all_gather": Case(more_passes(1) + ".*rank 0, in the backward pass"),
    "extra_forward_at_an_update": Case(more_passes(1)),
    "extra_forward_on_rank_0_at_a_save": Case(more_passes(0)),
    "extra_forward_on_rank_1_at_a_save": Case(r"began to save.*rank 1, at the start of forward pass 2"),
    "extra_forward_at_the_end": Case(more_passes(0) + ".*rank 1, after forward pass 1: has exited"),
    "extra_forward_at_an_exit_that_hangs": Case(more_passes(0)),
    "longer_generation": Case(more_passes(1)),
}
CHOSEN = {name: case for name, case in CASES.items() if case.is_quick or EVERY_CASE}


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """Runs the jobs of all selected tests together, since they mostly sleep."""
    calls = [item.callspec.params for item in request.session.items if "jobs" in item.fixturenames]
    sizes = {name: case.size for name, case in CHOSEN.items() if {"name": name} in calls}
    folder = tmp_path_factory.mktemp("jobs")
    run(sys.executable, "-m", "helpers.nursery", folder, json.dumps(sizes), cwd=ROOT / "tests")
    return folder


def outcome(folder):
    """Each rank's exit code, time of exit and output."""
    ends = json.loads((folder / "ends.json").read_text())
    return [(code, end, (folder / f"{rank}.log").read_text()) for rank, (code, end) in enumerate(ends)]


@pytest.mark.parametrize("name", [name for name, case in CHOSEN.items() if case.message])
def test_every_rank_stops_and_says_why(jobs, name):
    for rank, (code, end, output) in enumerate(outcome(jobs / name)):
        assert end - (jobs / name / "struck").stat().st_mtime < 60, output
        if rank == 1 and name in ("extra_forward_at_the_end", "killed_with_its_monitor"):
            continue  # it ended with nothing left to speak for it
        assert code != 0, output
        assert ("Saved." in output) == (rank == 0 and name == "saving_on_a_schedulers_signal")
        assert re.search(rf"accelerate-kt: rank {rank} stops\..*{CASES[name].message}", output, re.DOTALL), output


@pytest.mark.parametrize("name", [name for name, case in CHOSEN.items() if not case.message])
def test_a_healthy_job_is_left_alone(jobs, name):
    for code, _, output in outcome(jobs / name):
        assert code == 0, output
        assert "stops." not in output


def holdings():
    gc.collect()
    process = psutil.Process()
    tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
    monitors = [child for child in process.children() if "monitor.py" in "".join(child.cmdline())]
    assert len(monitors) == torch.distributed.is_initialized()
    return sum(each.memory_info().rss for each in (process, *monitors)), tensors, process.num_fds()


def train_on_varying_lengths(model_options, layers):
    accelerator, model = make_accelerator(), build(**model_options)
    if layers is not None:
        del model.layers[layers:]
    model, optimizer = accelerator.prepare(model, make_optimizer(model, fused=True))
    lengths, held = random.Random(accelerator.process_index), []
    for step in range(1, 501):
        ids = torch.randint(VOCAB, (1, 256 if step == 1 else lengths.randint(2, 256)))
        accelerator.backward(model(input_ids=ids, labels=ids)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if step in (100, 500):
            held.append(holdings())
    return held


LONG_RUNS = {
    "grouped": (2, {"kind": "grouped"}, 1),
    "module_list": (2, {"kind": "module_list", "experts": 2}, 1),
    "alone": (1, {"kind": "qwen", "mode": "lora"}, None),
}


@pytest.mark.parametrize("name", LONG_RUNS if EVERY_CASE else ["grouped"])
def test_memory_does_not_grow_in_500_steps(ranks, monkeypatch, name):
    monkeypatch.setattr("helpers.ranks.TIMEOUT", 1200)  # thousands of collectives are slow on a busy machine
    size, *options = LONG_RUNS[name]
    for (early_bytes, *early_counts), (late_bytes, *late_counts) in ranks(size).run(train_on_varying_lengths, *options):
        print(f"{name}: {early_bytes / 2**20:.1f} MiB at step 100, {late_bytes / 2**20:.1f} MiB at step 500")
        assert late_counts == early_counts
        assert late_bytes - early_bytes < 10 * 2**20  # a process gains up to half of that while it warms up
