"""A real SIGKILL at a seeded point of a save leaves the previous checkpoint or the new one, whole.

`make test-kills` runs 200 of them.
"""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from transformers import TrainerCallback

from helpers.checkpoints import start
from helpers.models import build
from helpers.ranks import TIMEOUT, free_port, join_job
from helpers.trainer import make_trainer
from helpers.training import train_plain, train_prepared

pytestmark = pytest.mark.commands
OPTIONS = {"kind": "qwen", "mode": "lora"}
JOBS = list(
    itertools.product(
        ["same folder", "total_limit", "Trainer"], [(1, ""), (2, "FULL_STATE_DICT"), (2, "SHARDED_STATE_DICT")]
    )
)
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


class Fuse(TrainerCallback):
    """Counts this process's file operations during the second save. The kill comes at one, or just after it."""

    def __init__(self, at=None, delay=0.0):
        self.at, self.delay, self.count, self.is_lit = at, delay, 0, False

    def light(self):
        self.is_lit = True
        sys.addaudithook(self.hear)

    def hear(self, event, arguments):
        if self.is_lit and event in FILE_EVENTS:
            self.count += 1
            if self.count == self.at:
                kill = threading.Timer(self.delay, os.kill, (os.getpid(), signal.SIGKILL))
                kill.start()
                if not self.delay:
                    kill.join()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self.light()

    def on_save(self, *_, **__):
        self.is_lit = False


def job(folder, api, layout, fuse, is_resuming=False):
    """Saves after each of two steps, or resumes and goes on to the third."""
    if api == "Trainer":
        trainer = make_trainer(folder, OPTIONS, state_dict_type=layout, max_steps=2 + is_resuming, save_total_limit=1)
        trainer.add_callback(fuse)
        trainer.train(resume_from_checkpoint=is_resuming)
        return trainer.model.state_dict() if is_resuming else fuse.count
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=api == "total_limit", total_limit=1)
    accelerator, model, optimizer = start(OPTIONS, {"state_dict_type": layout}, project_config=project)
    optimizer.param_groups[0]["weight_decay"] = 0  # as in Trainer
    counter, place = torch.nn.Module(), None if api == "total_limit" else folder
    counter.register_buffer("steps", torch.tensor(0))
    accelerator.register_for_checkpointing(counter)
    if is_resuming:
        accelerator.load_state(place)
    for step in range(int(counter.steps), 2 + is_resuming):
        train_prepared(accelerator, model, optimizer, [step])
        counter.steps += 1
        if step == 1:
            fuse.light()
        accelerator.save_state(place)
        fuse.is_lit = False
    return model.state_dict() if is_resuming else fuse.count


def doomed(rank, size, port, *arguments):
    if size > 1:
        join_job(rank, size, port)
    job(*arguments)
    if arguments[-1].at is not None:  # the save ended first
        time.sleep(arguments[-1].delay)
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def operations():
    return {}


@pytest.fixture(scope="module")
def expected():
    model = build(**OPTIONS)
    return train_plain(model, optimizer=torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, weight_decay=0)).weights


@pytest.mark.parametrize("seed", range(200) if os.environ.get("ALL_KILLS") else (0, 1, 3, 5, 7))
def test_a_kill_leaves_a_whole_checkpoint(ranks, tmp_path, operations, expected, seed):
    (api, (size, layout)), draw = JOBS[seed % len(JOBS)], random.Random(seed)
    if (api, layout) not in operations:
        operations[api, layout] = ranks(size).run(job, tmp_path / "trial", api, layout, Fuse())
    victim = draw.choice([0, 0, size - 1])  # rank 0 does most
    fuse = Fuse(draw.randint(1, operations[api, layout][victim]), draw.choice([0, draw.uniform(0, 0.005)]))

    context, port, folder = multiprocessing.get_context("forkserver"), free_port(), tmp_path / "run"
    arguments = [(rank, size, port, folder, api, layout, fuse if rank == victim else Fuse()) for rank in range(size)]
    processes = [context.Process(target=doomed, args=each) for each in arguments]
    try:
        for process in processes:
            process.start()
        processes[victim].join(TIMEOUT)
        assert processes[victim].exitcode == -signal.SIGKILL
        time.sleep(draw.uniform(0, 0.1))  # until the launcher notices
    finally:
        for process in processes:
            process.kill()
            process.join()

    (resumed,) = ranks(1).run(job, folder, api, "", Fuse(), is_resuming=True)
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=2e-5)
    assert not [path for path in folder.rglob(".*") if path.is_dir()]
