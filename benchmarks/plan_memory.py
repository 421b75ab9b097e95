"""Measure a step's peak memory under FSDP2, with the model's own plan and as one unit. It needs Linux or GPUs."""

import argparse
import os

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from transformers import AutoModelForCausalLM, LlamaConfig

from on_ranks import on_ranks, reset_peak, resident

CONFIG = LlamaConfig(
    vocab_size=8192, hidden_size=1024, intermediate_size=2816, num_hidden_layers=16, num_attention_heads=8
)
# With no policy, stock Accelerate makes one unit of all layers, as NO_WRAP does here.
POLICIES = {"No plan": "NO_WRAP", "The model's plan": None}


def measure(policy):
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy=policy))
    on_gpu, before = accelerator.device.type == "cuda", resident("VmRSS")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIG)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    ids = torch.arange(128, device=accelerator.device)[None]
    for _ in range(2):  # the second step has the optimizer's state
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            reset_peak()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    peak = torch.cuda.max_memory_allocated() if on_gpu else resident("VmHWM") - before
    accelerator.end_training()
    return peak, loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that a freed tensor leaves the resident size at once
    print("| Ranks | Units | Peak memory of a rank | Loss |\n|---|---|---|---|")
    for size in parser.parse_args().ranks:
        baseline = None
        for name, policy in POLICIES.items():
            peak, loss = max(on_ranks(size, measure, policy))
            baseline = baseline or peak
            print(f"| {size} | {name} | {peak / 1e9:.2f} GB ({peak / baseline:.0%}) | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
