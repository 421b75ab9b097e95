"""Shard a custom model by an FSDP2 plan. It learns to count, with its head tied to its embedding.

accelerate launch --use_fsdp --fsdp_version 2 --num_processes 2 examples/fsdp_plan.py
"""

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.fsdp import FSDPModule

VOCABULARY, WIDTH = 32, 64
PLAN = {"embedding": "free_full_weight", "blocks.*": "free_full_weight", "head": "keep_full_weight"}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, numbers):
        hidden = self.embedding(numbers)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_plan=PLAN))
model = Counter()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
accelerator.print("sharded:", [name for name, part in model.named_modules() if name and isinstance(part, FSDPModule)])

for _ in range(30):
    numbers = torch.randint(VOCABULARY - 1, (64,), device=accelerator.device)
    loss = nn.functional.cross_entropy(model(numbers), numbers + 1)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()

with torch.no_grad():
    answers = model(torch.arange(5, device=accelerator.device)).argmax(-1)
accelerator.print("after 0 to 4 come", answers.tolist())
accelerator.end_training()
