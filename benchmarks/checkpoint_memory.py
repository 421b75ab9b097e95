"""Measure what saving and loading add to a rank's memory, against gathering the model on rank 0. It needs Linux."""

import os
import tempfile
from pathlib import Path

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import KTransformersPlugin
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from on_ranks import on_ranks, reset_peak, resident

CONFIG = Qwen3MoeConfig(
    vocab_size=512,
    hidden_size=256,
    moe_intermediate_size=384,
    num_hidden_layers=32,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_experts=24,
)
BASELINE = "`get_state_dict`, which gathers everything"


def added_by(call):
    reset_peak()
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


def measure(folder):
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin, kt_config=KTransformersPlugin(enabled=True))
    model = AutoModelForCausalLM.from_config(CONFIG)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    ids = torch.arange(8)[None]
    accelerator.backward(model(input_ids=ids, labels=ids, use_cache=False).loss)
    optimizer.step()
    optimizer.zero_grad()

    added = {BASELINE: added_by(lambda: accelerator.get_state_dict(model))}
    for layout in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        plugin.set_state_dict_type(layout)
        added[f"`save_state`, {layout}"] = added_by(lambda: accelerator.save_state(folder / "state"))
        added[f"`load_state`, {layout}"] = added_by(lambda: accelerator.load_state(folder / "state"))
    added["`save_pretrained`"] = added_by(lambda: model.save_pretrained(folder / "model"))
    accelerator.end_training()
    return added


def main():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that a freed tensor leaves the resident size at once
    with tempfile.TemporaryDirectory() as folder:
        ranks = on_ranks(2, measure, Path(folder))
    peaks = {call: max(added[call] for added in ranks) for call in ranks[0]}
    print("| Call | Added to a rank's peak |\n|---|---|")
    for call, peak in peaks.items():
        print(f"| {call} | {peak / 1e6:,.0f} MB ({peak / peaks[BASELINE]:.0%}) |")


if __name__ == "__main__":
    main()
