"""A `Trainer` script for a large model: bf16, gradient checkpointing, and a resume whenever it is started again.

accelerate launch --use_kt examples/long_run.py MODEL DATA.jsonl OUTPUT
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from chat_data import EXPERT_WEIGHTS, collate, encode, read_conversations

parser = argparse.ArgumentParser(description=__doc__)
for name in ("model", "data", "output"):
    parser.add_argument(name)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--save_steps", type=int, default=50)
args = parser.parse_args()

conversations = read_conversations(args.data)  # before the model, so that a bad line shows at once
arguments = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=4,
    learning_rate=2e-4,
    logging_steps=1,
    save_steps=args.save_steps,
    save_total_limit=2,
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
)
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="bfloat16")
model.gradient_checkpointing_enable()
trainer = Trainer(
    get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=EXPERT_WEIGHTS)),
    arguments,
    data_collator=collate,
    train_dataset=[encode(tokenizer, messages) for messages in conversations],
)
has_checkpoint = Path(args.output).is_dir() and get_last_checkpoint(args.output) is not None
trainer.train(resume_from_checkpoint=has_checkpoint)
