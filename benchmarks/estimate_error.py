"""`accelerate-kt estimate` beside the measured peak memory of the same job, on the CPU. It needs Linux."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import KTransformersPlugin
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, logging

import granite
from accelerate_kt.estimate.memory import DTYPES, Job, estimate
from accelerate_kt.estimate.shape import shape_of
from accelerate_kt.estimate.source import build, read_config
from on_ranks import on_ranks

ALLOWED = 0.15
STEPS = 2  # AdamW's moments exist from the second on
RUNS = [  # with the number of layers
    (Job(dtype="fp32", tokens=256), 24),
    (Job(dtype="fp32", tokens=1024), 24),
    (Job(dtype="fp32", tokens=1024, gradient_checkpointing=True), 24),
    (Job(dtype="bf16", tokens=256), 24),
    (Job(dtype="bf16", tokens=256, ranks=2), 24),
    (Job(dtype="fp32", tokens=1024, ranks=2, mode="frozen"), 12),
    (Job(dtype="fp32", tokens=256, mode="full"), 6),
]
ADAPTERS = {
    "frozen": {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]},
    "lora": {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


def train(job, config):
    """Returns when the first step began."""
    logging.set_verbosity_error()  # about the layers that are left out
    sharding = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="TRANSFORMER_BASED_WRAP")
    accelerator = Accelerator(
        cpu=True, kt_config=KTransformersPlugin(enabled=True), fsdp_plugin=sharding if job.ranks > 1 else None
    )
    model = AutoModelForCausalLM.from_pretrained(granite.MODEL, config=config, dtype=DTYPES[job.dtype])
    if job.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    if job.mode in ADAPTERS:
        model = get_peft_model(model, LoraConfig(r=job.lora_rank, **ADAPTERS[job.mode]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    model, optimizer = accelerator.prepare(model.train(), optimizer)
    batches = granite.batches(STEPS, job.ranks, job.tokens)
    accelerator.wait_for_everyone()
    start = time.monotonic()
    for ids in batches:
        granite.step(model, optimizer, ids[accelerator.process_index][None], accelerator)
    accelerator.end_training()
    return start


def resident():
    """Over all ranks. They map the same files, so those count once."""
    sizes = []
    for rank in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes.append(rank.memory_info())
    return sum(size.rss - size.shared for size in sizes) + max((size.shared for size in sizes), default=0)


def measure(job, config):
    """The peak of the whole job, and that of its steps."""
    samples = []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(on_ranks, job.ranks, train, job, config)
        while not running.done():
            samples.append((time.monotonic(), resident()))
            time.sleep(0.02)
    start = max(running.result())
    return max(size for _, size in samples), max(size for moment, size in samples if moment > start)


def compare(job, layers):
    """Prints a row, and returns its larger error."""
    config = read_config(granite.MODEL)
    config.num_hidden_layers, config.use_cache = layers, False
    needs = estimate(shape_of(build(config)), job, has_gpu=False)
    estimates = max(needs.training, needs.loading + needs.mapped), needs.training
    pairs = list(zip(estimates, measure(job, config), strict=True))
    settings = (
        job.mode,
        job.dtype,
        layers,
        job.ranks,
        f"{job.tokens:,}",
        "on" if job.gradient_checkpointing else "off",
    )
    figures = (f"{ours / 1e9:.2f} / {real / 1e9:.2f} GB ({ours / real - 1:+.0%})" for ours, real in pairs)
    print(f"| {' | '.join(map(str, (*settings, *figures)))} |", flush=True)
    return max(abs(ours / real - 1) for ours, real in pairs)


if __name__ == "__main__":
    print("| Mode | Dtype | Layers | Ranks | Tokens | Checkpointing | Whole job: estimate / peak | Steps alone |")
    print("|---" * 8 + "|")
    if max([compare(*run) for run in RUNS]) > ALLOWED:
        raise SystemExit(f"An estimate is more than {ALLOWED:.0%} from the measured peak.")
