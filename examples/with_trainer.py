"""An ordinary Transformers `Trainer` script, with nothing of accelerate-kt in it.

accelerate launch --use_kt examples/with_trainer.py [MODEL [OUTPUT]]
"""

import sys

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from chat_data import DEFAULT_DATA, DEFAULT_MODEL, EXPERT_WEIGHTS, collate, encode, read_conversations

name = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL
output = sys.argv[2] if len(sys.argv) > 2 else "output/trainer"

arguments = TrainingArguments(output, max_steps=8, per_device_train_batch_size=4, learning_rate=1e-3, logging_steps=1)
tokenizer = AutoTokenizer.from_pretrained(name)
lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=EXPERT_WEIGHTS)
trainer = Trainer(
    get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), lora),
    arguments,
    data_collator=collate,
    train_dataset=[encode(tokenizer, messages) for messages in read_conversations(DEFAULT_DATA)],
)
trainer.train()
trainer.save_model()
