"""Measure the time and peak memory of a training job on the CPU, in fresh processes. It needs Linux."""

import contextlib
import dataclasses
import os
import pkgutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import KTransformersPlugin
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, logging

import granite
from accelerate_kt.cli.estimate.memory import DTYPES, Job, estimate
from accelerate_kt.cli.estimate.shape import build, read_config, shape_of
from on_ranks import on_ranks, resident

STOCK_IMPLEMENTATIONS = ("eager", "grouped_mm")  # `batched_mm` copies an expert for each token, and does not fit
UNSLOTH = Path(__file__).parents[1] / ".venv-unsloth"
OPTIMIZERS = {
    "adamw": ("torch.optim:AdamW", {"fused": True}),
    "adamw_8bit": ("bitsandbytes.optim:AdamW8bit", {}),
    "adafactor": ("transformers:Adafactor", {"relative_step": False, "scale_parameter": False}),
    "adagrad": ("torch.optim:Adagrad", {}),
}
ADAPTERS = {
    "frozen": {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]},
    "lora": {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


class Run(NamedTuple):
    job: Job
    layers: int | None = None
    model: str = granite.MODEL
    steps: int = 3  # timed steps, after one warm-up step

    @property
    def config(self):
        config = read_config(self.model)
        config.num_hidden_layers, config.use_cache = self.layers or config.num_hidden_layers, False
        return config

    @property
    def has_masters(self):
        """Whether the job keeps fp32 master weights under autocast, as full fine-tuning in bf16 does on both sides."""
        return self.job.mode == "full" and self.job.dtype == "bf16"

    def estimated(self):
        return estimate(
            shape_of(build(self.config)), dataclasses.replace(self.job, retains=True), has_gpu=False
        ).host_needed


class Figures(NamedTuple):
    seconds: float
    peak: int
    losses: list[float]
    loading: int  # the most that a rank added while it loaded
    loaded: int  # and what remained of that


def measure(run, stock=None):
    """Run the job with KT on, unless `stock` names one of Transformers' experts implementations, or `unsloth`."""
    peak = 0
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(on_ranks, run.job.ranks, _train, run, stock)
        while not running.done():
            peak = max(peak, _resident_in_ranks())
            time.sleep(0.05)
    slowest = max(running.result())
    return slowest._replace(peak=max(peak, slowest.peak))


def fastest_stock(run):
    """Measure the stock experts implementation that is fastest on two layers. Return its figures and its name."""
    (times,) = on_ranks(1, _times_of_implementations, run._replace(layers=2, steps=1))
    return measure(run, name := min(times, key=times.get)), name


def _times_of_implementations(run):
    return {name: _train(run, name).seconds for name in STOCK_IMPLEMENTATIONS}


def _train(run, stock):
    job, accelerator = run.job, None
    logging.set_verbosity_error()  # about the layers that are left out
    torch.set_num_threads(max(1, psutil.cpu_count(logical=False) // job.ranks))
    config, batches = run.config, granite.batches(1 + run.steps, job.ranks, job.tokens)
    batches %= config.vocab_size
    if not stock:
        settings = {"kt_expert_weight_format": job.kt_expert_weight_format, "kt_activation_policy": {"cpu": "retain"}}
        settings |= {"kt_expert_optimizer": job.kt_expert_optimizer, "kt_trainable_experts": job.kt_trainable_experts}
        sharding = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="TRANSFORMER_BASED_WRAP")
        plugins = {"kt_config": KTransformersPlugin(True, settings), "fsdp_plugin": sharding if job.ranks > 1 else None}
        accelerator = Accelerator(cpu=True, **plugins)
    build(config)  # so that what it imports does not count as loading
    before, dtype = resident("VmRSS"), torch.float32 if run.has_masters else DTYPES[job.dtype]
    model = _load_with_unsloth(run, dtype) if stock == "unsloth" else _load(run, dtype, stock)
    optimizer = make_optimizer(job.optim, [p for p in model.train().parameters() if p.requires_grad])
    if accelerator:
        model, optimizer = accelerator.prepare(model, optimizer)
    loading, loaded, seconds, losses = resident("VmHWM") - before, resident("VmRSS") - before, [], []
    for ids in batches:
        start = time.perf_counter()
        own = ids[accelerator.process_index if accelerator else 0][None]
        losses.append(granite.step(model, optimizer, own, accelerator, autocast=run.has_masters).item())
        seconds.append(time.perf_counter() - start)
    if accelerator:
        accelerator.end_training()
    return Figures(statistics.median(seconds[1:]), resident("VmHWM"), losses, loading, loaded)


def _load(run, dtype, stock):
    job = run.job
    model = AutoModelForCausalLM.from_pretrained(
        run.model, config=run.config, dtype=dtype, experts_implementation=stock
    )
    if job.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=job.lora_rank, **ADAPTERS[job.mode])) if job.mode in ADAPTERS else model


def _load_with_unsloth(run, dtype):
    os.environ.update(UNSLOTH_FORCE_CPU="1", UNSLOTH_DISABLE_STATISTICS="1")
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(UNSLOTH / "compiled")
    sys.path.append(str(UNSLOTH))
    from unsloth import FastModel

    job, shared = run.job, {"use_gradient_checkpointing": run.job.gradient_checkpointing}
    model, _ = FastModel.from_pretrained(snapshot_download(run.model), dtype=dtype, load_in_4bit=False, **shared)
    model.config.use_cache = False
    adapters = {"r": job.lora_rank, "lora_alpha": LoraConfig.lora_alpha, "random_state": 0, **ADAPTERS[job.mode]}
    return FastModel.get_peft_model(model, **adapters, **shared)


def make_optimizer(name, parameters):
    kind, options = OPTIMIZERS[name]
    return pkgutil.resolve_name(kind)(parameters, lr=2e-5, **options)


def _resident_in_ranks():
    """Add up the ranks' resident memory, counting the files that they all map once."""
    sizes = []
    for rank in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes.append(rank.memory_info())
    return sum(size.rss - size.shared for size in sizes) + max((size.shared for size in sizes), default=0)
