"""The model and the text on which the benchmarks train, and one training step."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).parents[1] / "examples" / "data" / "home_commands.jsonl"


def load(dtype="float32"):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, use_cache=False)
    torch.manual_seed(0)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets))
    return model.train(), torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)


def batches(count, rows, length):
    """Return token ids of shape (count, rows, length). Each batch has other text, so routing differs between steps."""
    lines = (json.loads(line) for line in TEXT.read_text("utf-8").splitlines())
    text = "\n".join(f"{line['prompt']} {line['completion']}" for line in lines)
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    return ids[torch.arange(count * rows * length) % len(ids)].view(count, rows, length)


def step(model, optimizer, ids, accelerator=None, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    clip = accelerator.clip_grad_norm_ if accelerator else torch.nn.utils.clip_grad_norm_
    clip(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
