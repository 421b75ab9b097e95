"""Fine-tune with context parallelism, which splits each long sequence between the ranks.

accelerate launch --num_processes 2 --parallelism_config_cp_size 2 examples/context_parallel.py [MODEL [OUTPUT]]

Add `--use_kt` to keep the experts in host memory.
"""

import sys

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from chat_data import DEFAULT_DATA, DEFAULT_MODEL, encode, read_conversations

LENGTH, STEPS = 512, 4

name = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL
output = sys.argv[2] if len(sys.argv) > 2 else "output/context-parallel"

accelerator = Accelerator()
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="sdpa")
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
examples = [encode(tokenizer, messages) for messages in read_conversations(DEFAULT_DATA)]
text = {key: torch.tensor([token for example in examples for token in example[key]]) for key in ("input_ids", "labels")}
starts = range(0, len(text["labels"]) - LENGTH + 1, LENGTH)[:STEPS]
rows = [{key: tokens[start : start + LENGTH] for key, tokens in text.items()} for start in starts]
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows))

model.train()
for step, batch in enumerate(loader, 1):
    with accelerator.maybe_context_parallel(buffers=list(batch.values()), buffer_seq_dims=[1] * len(batch)):
        loss = model(**batch).loss
        accelerator.backward(loss)
        tokens = batch["input_ids"].shape[1]
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.3f}, with {tokens} of {LENGTH} tokens on this rank")

weights = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(output, state_dict=weights)
accelerator.end_training()
