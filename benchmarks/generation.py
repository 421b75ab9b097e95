"""Measure how many tokens a second Granite generates for one sequence, on the engine and in llama.cpp."""

import json
import statistics
import subprocess
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import torch
from accelerate import Accelerator
from huggingface_hub import snapshot_download

import granite
from accelerate_kt import KTransformersPlugin
from llama_cpp import convert

TOKENS, REPEATS, THREADS = 32, 5, psutil.cpu_count(logical=False)
BENCH = "native/bin/llama-bench"


def on_the_engine(dtype):
    """Return the speed with adapters on the experts, and with those switched off. The two take turns."""
    accelerator = Accelerator(cpu=True, kt_config=KTransformersPlugin(True, {"kt_num_threads": THREADS}))
    model, prompt = accelerator.prepare(granite.load(dtype)[0]).eval(), granite.batches(1, 1, 1)[0]
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "use_cache": True}

    def speed(context):
        with context():
            start = time.perf_counter()
            model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **settings)
            return TOKENS / (time.perf_counter() - start)

    turns = [(speed(nullcontext), speed(model.disable_adapter)) for _ in range(1 + REPEATS)]
    return [statistics.median(speeds) for speeds in zip(*turns[1:], strict=True)]


def in_llama_cpp(tools):
    """Return the speed in the faster 16-bit type, and that type."""

    def speed(file):
        flags = ["-m", file, "-t", THREADS, "-p", 0, "-n", TOKENS, "-r", 3, "-o", "json"]
        output = subprocess.run([tools / BENCH, *map(str, flags)], check=True, capture_output=True)
        return statistics.median(json.loads(output.stdout)[0]["samples_ts"])

    with tempfile.TemporaryDirectory() as scratch:
        model = snapshot_download(granite.MODEL)
        return max((speed(convert(model, tools, Path(scratch), kind)), kind) for kind in ("f16", "bf16"))
