"""An ordinary TRL `SFTTrainer` script, with nothing of accelerate-kt in it.

accelerate launch --use_kt examples/with_trl.py [MODEL [OUTPUT]]
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from chat_data import DEFAULT_DATA, DEFAULT_MODEL, EXPERT_WEIGHTS, read_conversations

name = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL
output = sys.argv[2] if len(sys.argv) > 2 else "output/trl"

rows = [{"prompt": messages[:-1], "completion": messages[-1:]} for messages in read_conversations(DEFAULT_DATA)]
trainer = SFTTrainer(
    name,
    SFTConfig(
        output,
        max_steps=8,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=1,
        bf16=torch.cuda.is_available(),  # TRL's default, bf16, needs a GPU
    ),
    train_dataset=Dataset.from_list(rows),
    peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=EXPERT_WEIGHTS),
)
trainer.train()
trainer.save_model()
