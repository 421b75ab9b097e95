"""Stock `Trainer` and `SFTTrainer`, with only the variables that the launcher sets."""

import os

from datasets import Dataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig
from trl import SFTConfig, SFTTrainer

import accelerate_kt
from helpers.loading import for_mode, load
from helpers.models import build
from helpers.tokenizer import tiny_tokenizer
from helpers.training import BATCH, MAX_NORM, batch

ROWS = [{"input_ids": ids.tolist(), "labels": ids.tolist()} for step in range(3) for ids in batch(step)]


def make_trainer(folder, options, kt=True, state_dict_type="SHARDED_STATE_DICT", trl=False, fsdp=(), **arguments):
    size = int(os.environ.get("WORLD_SIZE", "1"))
    os.environ["ACCELERATE_USE_KT"] = str(kt)
    if size > 1:
        os.environ.update(
            ACCELERATE_USE_FSDP="true",
            FSDP_VERSION="2",
            FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
            FSDP_STATE_DICT_TYPE=state_dict_type,
            FSDP_CPU_RAM_EFFICIENT_LOADING="true",
        )
        os.environ.update(fsdp)
    arguments = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "max_steps": 3,
        "per_device_train_batch_size": BATCH // size // 2,
        "per_device_eval_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "lr_scheduler_type": "constant",
        "max_grad_norm": MAX_NORM,
        "logging_steps": 1,
        "save_steps": 1,
        "disable_tqdm": True,
        "report_to": [],
    } | arguments
    data = {"train_dataset": Dataset.from_list(ROWS), "eval_dataset": Dataset.from_list(ROWS[:BATCH])}
    if trl:
        config = SFTConfig(router_aux_loss_coef=0.0, **arguments)
        return SFTTrainer(make_model(**options), config, processing_class=tiny_tokenizer(), **data)
    return Trainer(make_model(**options), TrainingArguments(**arguments), **data)


def make_model(sharded_from=None, checkpoint=None, **options):
    if checkpoint is not None:
        return for_mode(load(checkpoint), "qwen", options.get("mode", "full"))
    if sharded_from is None:
        return build(**options)
    return AutoModelForCausalLM.from_pretrained(sharded_from, distributed_config=DistributedConfig(fsdp_size=2))


def fit(folder, options, resume=None, evaluate_first=False, **arguments):
    trainer = make_trainer(folder, options, **arguments)
    first_loss = trainer.evaluate()["eval_loss"] if evaluate_first else None
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    weights = {name: value.clone() for name, value in trainer.accelerator.get_state_dict(trainer.model).items()}
    return steps, weights, first_loss, accelerate_kt.describe(trainer.model).expert_layers
