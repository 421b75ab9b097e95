"""Compare each `kt_expert_device` with two stock GPU setups, for LoRA on random weights of Qwen3-30B-A3B's shape.

It needs no network, and starts no measurement after 8 minutes. On a simulated GPU it runs at a tiny size, which shows
only that it works.
"""

import argparse
import gc
import math
import time

import psutil
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import accelerate_kt
from accelerate_kt.moe import calibration
from accelerate_kt.moe.ops.streaming import Streamer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tiny", action="store_true", default="Simulated" in torch.cuda.get_device_name())
parser.add_argument("--layers", type=int, help="default: as many as time and memory allow, up to 12")
OPTIONS, DEVICE = parser.parse_args(), torch.device("cuda:0")
TOKENS = (8, 32) if OPTIONS.tiny else (512, 2048, 8192)
SHAPE = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_attention_heads": 32}
TINY = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 16, "num_attention_heads": 4, "vocab_size": 64}
STEPS, SECONDS, START = 3, 8 * 60, time.monotonic()  # the first step is not timed
OFFLOAD, RESIDENT = "stock FSDP2 with CPU offload", "stock, all on the GPU"


class CountingStreamer(Streamer):
    streamed = 0

    def stage(self, group, stacks, *others):
        CountingStreamer.streamed += len(group.experts) * sum(s.nbytes // len(s) for s in stacks if s is not None)
        return super().stage(group, stacks, *others)


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


def bus_rate():
    """Return the bytes per second of large copies from pinned memory to the GPU."""
    source = torch.ones(2**20 if OPTIONS.tiny else 2**28, dtype=torch.uint8, pin_memory=True)
    target, times = torch.empty_like(source, device=DEVICE), []
    for _ in range(5):
        start = now()
        target.copy_(source, non_blocking=True)
        times.append(now() - start)
    return source.nbytes / min(times)


def random_model(layers):
    sizes = (TINY if OPTIONS.tiny else SHAPE) | {"num_experts_per_tok": 8, "num_key_value_heads": 4, "head_dim": 128}
    config = Qwen3MoeConfig(**sizes, num_hidden_layers=layers, use_cache=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    noise = (torch.randn(2**23) / 50).bfloat16()
    for name, parameter in model.to_empty(device="cpu").named_parameters():
        for piece in parameter.data.view(-1).split(2**22):
            start = int(torch.randint(2**22, ()))
            piece.copy_(noise[start : start + len(piece)] + ("norm" in name))
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.gradient_checkpointing_enable()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return get_peft_model(model, LoraConfig(r=8, target_modules=[], target_parameters=targets)).train()


def placed(model, setup):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    if setup == RESIDENT:
        return model.to(DEVICE)
    if setup == OFFLOAD:
        dist.init_process_group("cpu:gloo,cuda:nccl", rank=0, world_size=1, store=dist.HashStore())
        options = {"mesh": init_device_mesh(DEVICE.type, (1,)), "offload_policy": CPUOffloadPolicy()}
        for parameter in model.parameters():  # an FSDP unit has one dtype
            parameter.data = parameter.data.bfloat16()
        for module in (*model.base_model.model.model.layers, model):
            fully_shard(module, **options)
        return model
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = {"kt_expert_device": setup, "kt_activation_policy": {"cpu": "retain"}}
    return Accelerator(kt_config=accelerate_kt.KTransformersPlugin(True, settings)).prepare(model)


def measure(setup, layers, sizes):
    """Return a step's seconds, peak bytes on the GPU and streamed bytes, for each number of tokens."""
    model, figures = placed(random_model(layers), setup), {}
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for tokens in sizes:
        if time.monotonic() - START > SECONDS:
            break
        times, CountingStreamer.streamed = [], 0
        torch.cuda.reset_peak_memory_stats()
        try:
            for _ in range(STEPS):
                ids, start = torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE), now()
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                times.append(now() - start)
        except torch.OutOfMemoryError:
            break
        figures[tokens] = (
            min(times[1:]),
            torch.cuda.max_memory_allocated(),
            CountingStreamer.streamed / STEPS,
        )
    del model, optimizer
    gc.collect()
    return figures


def layers_in_time():
    """Choose a layer count at which the CPU, the slowest setup, takes a fifth of the time and every setup fits."""
    seconds = measure("cpu", 1, TOKENS[1:2])[TOKENS[1]][0] * STEPS * sum(TOKENS) / TOKENS[1]
    free_bytes = [psutil.virtual_memory().available, torch.cuda.mem_get_info()[1] - 16e9]
    return max(1, min(math.floor(SECONDS / 5 / seconds), int(min(free_bytes) / 4e9), 2 if OPTIONS.tiny else 12))


def main():
    accelerate_kt.install()  # it may run from the source tree
    calibration.streamer_for = CountingStreamer
    rate, layers = bus_rate(), OPTIONS.layers or layers_in_time()
    name = torch.cuda.get_device_name()
    print(f"{name}; {torch.get_num_threads()} CPU threads; {layers} layers; the bus carries {rate / 1e9:.1f} GB/s.\n")
    print("| Experts | Tokens | Tokens/s | Peak GPU memory | Share of the bus's rate |\n|---|---|---|---|---|")
    results = {}
    for setup in ("gpu", "auto", "cpu", RESIDENT, OFFLOAD):
        results[setup] = measure(setup, layers, TOKENS)
        for tokens in TOKENS:
            if tokens not in results[setup]:
                print(f"| {setup} | {tokens:,} | out of memory or time | | |")
                continue
            seconds, peak, streamed = results[setup][tokens]
            share = f"{streamed / seconds / rate:.0%}" if streamed else ""
            print(f"| {setup} | {tokens:,} | {tokens / seconds:,.0f} | {peak / 1e9:.1f} GB | {share} |", flush=True)
    dist.destroy_process_group()
    print("\nTargets: `auto` at 0.95 of the better of `cpu` and `gpu`, and 2 of FSDP2; `gpu` at 80% of the bus.")
    for tokens in sorted(set.intersection(*(set(results[setup]) for setup in ("auto", "cpu", "gpu", OFFLOAD)))):
        auto, cpu, gpu, offload = (results[setup][tokens][0] for setup in ("auto", "cpu", "gpu", OFFLOAD))
        print(f"{tokens:,} tokens: `auto` is at {min(cpu, gpu) / auto:.2f} and {offload / auto:.2f}.")


if __name__ == "__main__":
    main()
