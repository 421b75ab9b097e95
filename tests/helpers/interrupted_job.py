"""A script that takes one step, saves, and meets the fault that it is given. Started again, it resumes."""

import os
import signal
import sys
import time

import torch
from accelerate import Accelerator

import accelerate_kt
from helpers.models import build
from helpers.training import make_optimizer, train_prepared

accelerator, resumes = Accelerator(), os.path.exists("state")
model = build("granite", "full", experts=5, seed=accelerator.process_index + 7 * resumes)
model, optimizer = accelerator.prepare(model, make_optimizer(model))
if resumes:
    accelerator.load_state("state")
record = train_prepared(accelerator, model, optimizer, range(1, 3) if resumes else range(1))
local_experts = accelerate_kt.describe(model).local_experts
torch.save((record, local_experts), f"{'second' if resumes else 'first'}{accelerator.process_index}.pt")
if not resumes:
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    victim, rank = sys.argv[1:]
    if accelerator.process_index == int(rank):
        open("struck", "w").close()
        for pid in {"rank": [os.getpid()], "launcher": [os.getppid()], "both": [os.getppid(), os.getpid()]}[victim]:
            os.kill(pid, signal.SIGKILL)
    time.sleep(3600)  # no collective will tell these ranks
accelerator.end_training()
