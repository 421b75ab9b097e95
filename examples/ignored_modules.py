"""Train a whole model under FSDP2, and leave its norms and the last projection of each MLP unsharded.

accelerate launch --use_fsdp --fsdp_version 2 --num_processes 2 examples/ignored_modules.py [MODEL [OUTPUT]]
"""

import sys

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from chat_data import DEFAULT_DATA, collate, encode, read_conversations

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
output = sys.argv[2] if len(sys.argv) > 2 else "output/ignored-modules"

plugin = FullyShardedDataParallelPlugin(ignored_modules=[r".*norm", r"model\.layers\.\d+\.mlp\.down_proj"])
accelerator = Accelerator(fsdp_plugin=plugin)
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
examples = [encode(tokenizer, messages) for messages in read_conversations(DEFAULT_DATA)[:32]]
loader = DataLoader(examples, batch_size=4, shuffle=True, collate_fn=collate)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
whole = [parameter for parameter in model.parameters() if not isinstance(parameter, DTensor)]
accelerator.print(f"{len(whole)} parameters are whole on every rank")

model.train()
for step, batch in enumerate(loader, 1):
    loss = model(**batch).loss
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.3f}")

weights = accelerator.get_state_dict(model)  # every rank takes part
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(output, state_dict=weights)
accelerator.end_training()
