"""Trains with transformers-kt's Trainer and kt-kernel, then again from the checkpoint half way. For the launcher."""

import sys
from pathlib import Path

import torch
from kt_kernel.sft import get_kt_named_trainable_params, wrap_moe_layers_with_kt_wrapper
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from checkpoints import with_module_list_experts
from recipe import ALPHA, BATCH, EPSILON, LEARNING_RATE, MAX_NORM, RANK, STEPS, batches

weights, variant, source = sys.argv[1:]
mode = variant.removeprefix("module_list-")


class Recorder(TrainerCallback):
    """Keeps all that trains, before and after. Rank 0 alone has the experts' part."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.start = self.trained(model)

    def on_train_end(self, args, state, control, model, **kwargs):
        self.end = self.trained(model)

    def trained(self, model):
        names = {p: name for name, p in [*get_kt_named_trainable_params(model), *model.named_parameters()]}
        return {
            name: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().float().clone()
            for p, name in names.items()
            if p.requires_grad
        }


def train(output, checkpoint=None):
    kt_config = {
        "kt_expert_weight_format": weights,
        "kt_train_mode": mode,
        "kt_activation_policy": {"cpu": "retain", "gpu": "retain"},
    }
    if mode == "lora":
        kt_config |= {"kt_lora_rank": RANK, "kt_lora_alpha": ALPHA}
    if weights == "mxfp4":
        kt_config |= {"kt_weight_path": source, "kt_non_expert_weight_path": str(Path("cache").absolute())}
    arguments = TrainingArguments(  # before the model, whose loading it changes
        output,
        kt_config=kt_config,
        use_cpu=True,
        bf16=True,
        max_steps=STEPS,
        save_steps=STEPS // 2,
        logging_steps=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        adam_epsilon=EPSILON,
        max_grad_norm=MAX_NORM,
        train_sampling_strategy="sequential",
        disable_tqdm=True,
    )
    arguments.per_device_train_batch_size = BATCH // arguments.world_size
    targets = ["q_a_proj" if weights == "mxfp4" else "q_proj"]
    if variant == mode:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    else:
        model, targets = with_module_list_experts(), [*targets, "gate_proj", "up_proj", "down_proj"]
        model._kt_wrappers = wrap_moe_layers_with_kt_wrapper(model, kt_config | {"kt_skip_expert_loading": False})
    torch.manual_seed(1 if checkpoint else 0)  # so that a resume cannot be right by starting from the same adapters
    if mode == "lora":
        model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets))
    else:  # kt-kernel holds a router under two names, and `save_pretrained` refuses that unless it is told
        for wrapper in model._kt_wrappers:
            wrapper._tied_weights_keys = {"_original_router.weight": "gate.weight"}
    recorder = Recorder()
    # Their Trainer would count the first label, which no token predicts.
    rows = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in batches().flatten(0, 1).tolist()]
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[recorder])
    trainer.train(checkpoint)
    trainer.save_model()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    record = {
        "losses": [entry["loss"] for entry in logs],
        "norms": [entry["grad_norm"] for entry in logs],
        "start": recorder.start,
        "end": recorder.end,
        "is_sharded": any(hasattr(parameter, "device_mesh") for parameter in model.parameters()),
    }
    if trainer.is_world_process_zero():
        torch.save(record, Path(output, "record.pt"))
    return trainer


train("whole")
train("resumed", f"whole/checkpoint-{STEPS // 2}").accelerator.end_training()
