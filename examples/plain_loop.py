"""An ordinary Accelerate loop, with nothing of accelerate-kt in it.

accelerate launch --use_kt examples/plain_loop.py [MODEL [OUTPUT]]
"""

import sys

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from chat_data import DEFAULT_DATA, DEFAULT_MODEL, EXPERT_WEIGHTS, collate, encode, read_conversations

name = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL
output = sys.argv[2] if len(sys.argv) > 2 else "output/plain-loop"

accelerator = Accelerator()
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=EXPERT_WEIGHTS))
examples = [encode(tokenizer, messages) for messages in read_conversations(DEFAULT_DATA)[:32]]
loader = DataLoader(examples, batch_size=4, shuffle=True, collate_fn=collate)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

model.train()
for step, batch in enumerate(loader, 1):
    loss = model(**batch).loss
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.3f}")

accelerator.unwrap_model(model).save_pretrained(output)
accelerator.end_training()
