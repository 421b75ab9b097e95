"""A script that knows nothing of KT or FSDP, for the launcher to start."""

import os
import sys

import torch
from accelerate import Accelerator, PartialState

import accelerate_kt
from helpers.models import build
from helpers.training import make_optimizer, train_prepared

with PartialState().main_process_first():  # scripts often touch the state before they make an Accelerator
    model = build("granite", sys.argv[1], seed=PartialState().process_index)
accelerator = Accelerator()
model, optimizer = accelerator.prepare(model, make_optimizer(model))
record = train_prepared(accelerator, model, optimizer)
accelerator.save_state("state")
accelerator.load_state("state")
facts = {
    "is_fsdp2": accelerator.is_fsdp2,
    "expert_layers": accelerate_kt.describe(model).expert_layers,
    "threads": torch.get_num_threads(),
    "gloo_workers": torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._threads
    if accelerator.use_distributed
    else None,
    "variables": dict(os.environ),
}
torch.save((record, facts), f"rank{accelerator.process_index}.pt")
accelerator.end_training()
