"""QLoRA in an ordinary Accelerate loop. Each rank holds its share of the 4-bit weights.

accelerate launch --use_fsdp --fsdp_version 2 --num_processes 2 examples/qlora.py [MODEL [OUTPUT]]
accelerate launch --use_deepspeed --zero_stage 3 --zero3_save_16bit_model true --num_processes 2 examples/qlora.py
"""

import sys

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from chat_data import DEFAULT_DATA, collate, encode, read_conversations

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
output = sys.argv[2] if len(sys.argv) > 2 else "output/qlora"

accelerator = Accelerator()
dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision, torch.float32)
quantization = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=quantization, dtype=dtype)
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
examples = [encode(tokenizer, messages) for messages in read_conversations(DEFAULT_DATA)[:32]]
loader = DataLoader(examples, batch_size=4, shuffle=True, collate_fn=collate)
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

model.train()
for step, batch in enumerate(loader, 1):
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.3f}")

state = accelerator.get_state_dict(model)  # every rank takes part
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(output, state_dict=state)
accelerator.end_training()
