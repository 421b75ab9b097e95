"""Measure how a LoRA checkpoint scales with frozen experts, and `export` with the tensor count. It needs Linux."""

import functools
import statistics
import tempfile
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import KTransformersPlugin
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from accelerate_kt import describe
from accelerate_kt.cli.export.command import export
from checkpoint_memory import added_by


def save_base(folder, experts, intermediate, hidden, layers):
    sizes = {
        "num_experts": experts,
        "moe_intermediate_size": intermediate,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = Qwen3MoeConfig(vocab_size=512, num_experts_per_tok=2, **heads, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def seconds(call):
    """Return the call's CPU time, which other jobs and the disk disturb least."""
    start = time.process_time()
    call()
    return time.process_time() - start


def checkpoint_cost(base, folder, weight_format):
    """Return the experts' bytes, and a save's time and added memory. LoRA is on attention, so only experts grow."""
    accelerator = Accelerator(
        cpu=True, kt_config=KTransformersPlugin(enabled=True, kt_config={"kt_expert_weight_format": weight_format})
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules=["q_proj"]))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))
    ids, save, times = torch.arange(8)[None], functools.partial(accelerator.save_state, folder), []
    for _ in range(9):
        accelerator.backward(model(input_ids=ids, labels=ids).loss)
        optimizer.step()
        times.append(seconds(save))
    return describe(model).host_bytes, statistics.median(times), added_by(save)


def export_cost(folder, experts):
    base = save_base(folder / "base", experts, intermediate=16, hidden=16, layers=8)
    lora = LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(folder / "adapter")
    runs = [functools.partial(export, folder / "adapter", folder / str(n), "merged", None, None) for n in range(3)]
    return min(map(seconds, runs))


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small, large = (export_cost(folder / str(experts), experts) for experts in (156, 1560))
        print(f"`export` of 37,440 expert tensors takes {large / small:.1f} times as long as 3,744 ({small:.1f} s).")
        bases = [
            save_base(folder / f"base-{intermediate}", 8, intermediate, hidden=512, layers=4)
            for intermediate in (256, 2560)
        ]
        print("| Frozen experts | Held | `save_state` | Added to the peak |\n|---|---|---|---|")
        for weight_format in ("bf16", "int4"):
            costs = [checkpoint_cost(base, folder / "state", weight_format) for base in bases]
            for held, taken, added in costs:
                print(f"| {weight_format} | {held / 1e6:.0f} MB | {taken / costs[0][1]:.2f} | {added / 1e6:.1f} MB |")


if __name__ == "__main__":
    main()
