"""Measure LoRA steps of a 7B MoE whose experts are in memory, mapped from disk, and mapped with half the room.

It needs Linux, and 18 GB in the temporary folder, which should be on the disk to measure. To leave room for half of the
experts without privileges, the pages that the engine releases are dropped from the page cache at once.
"""

import argparse
import gc
import mmap
import os
import statistics
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import psutil
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import granite
from accelerate_kt import KTransformersPlugin, describe
from accelerate_kt.moe.weights import expert_cache, prefetch
from accelerate_kt.utils import host_memory
from random_models import OLMOE, save_random


def anonymous_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def start(folder, **settings):
    """Return a function that runs one step, the model, and the seconds and anonymous bytes that starting took."""
    gc.collect()
    before, began = anonymous_bytes(), time.perf_counter()
    plugin = KTransformersPlugin(True, {"kt_activation_policy": {"cpu": "retain"}} | settings)
    accelerator = Accelerator(cpu=True, kt_config=plugin)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", use_cache=False)
    torch.manual_seed(0)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=8, target_modules=[], target_parameters=targets)).train()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    model, optimizer = accelerator.prepare(model, optimizer)
    cost = time.perf_counter() - began, anonymous_bytes() - before
    return lambda ids: granite.step(model, optimizer, ids, accelerator), model, cost


def drop(file):
    """Remove one layer's file from this process and from the page cache."""
    next(iter(file.weights.values())).memory.madvise(mmap.MADV_DONTNEED)
    with file.path.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(files):
    """Return the bytes a second of plain sequential reads."""
    for file in files:
        drop(file)
    buffer, began = bytearray(2**24), time.perf_counter()
    for file in files:
        with file.path.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass
    return sum(file.path.stat().st_size for file in files) / (time.perf_counter() - began)


@contextmanager
def room_for_half(files):
    """Tell the engine that half of its experts fit, and drop at once the pages that it offers Linux."""
    for file in files:
        drop(file)
    half = sum(file.path.stat().st_size for file in files) / 2
    with mock.patch.object(prefetch, "room_for_files", lambda: half), mock.patch.object(host_memory, "_MADV_COLD", 21):
        yield  # 21 is MADV_PAGEOUT


def resident_share(files):
    paths = {str(file.path) for file in files}
    held = sum(each.rss for each in psutil.Process().memory_maps() if each.path in paths)
    return held / sum(file.path.stat().st_size for file in files)


def timed(step, ids):
    read, began = psutil.Process().io_counters().read_bytes, time.perf_counter()
    loss = step(ids)
    return time.perf_counter() - began, psutil.Process().io_counters().read_bytes - read, loss


def main(folder, format, tokens, steps):
    (base := folder / "base").mkdir()
    save_random(OLMOE, base)
    files, opened = [], expert_cache._LayerFile.open
    expert_cache._LayerFile.open = lambda file: opened(file) and not files.append(file)
    settings = {"kt_expert_weight_format": format, "kt_expert_cache": str(folder / "cache")}
    first_start = start(base, **settings)[2]
    files.clear()
    cached, model, second_start = start(base, **settings)
    in_memory, _, plain_start = start(base, kt_expert_weight_format=format)
    print(f"The experts take {describe(model).host_bytes / 1e9:.2f} GB as {format}.")
    for name, (seconds, held) in {"Without": plain_start, "First": first_start, "Second": second_start}.items():
        print(f"{name:8} start: {seconds:5.1f} s, {held / 1e9:.2f} GB of anonymous memory")

    generator = torch.Generator().manual_seed(0)
    for count in tokens:
        rate, rows = disk_rate(files), {"fits": [], "half": []}
        for name, results in rows.items():
            with room_for_half(files) if name == "half" else nullcontext():
                for ids in torch.randint(OLMOE.vocab_size, (steps + 2, 1, count), generator=generator):
                    (compute, _, expected), (seconds, read, loss) = timed(in_memory, ids), timed(cached, ids)
                    assert torch.equal(loss, expected)
                    results.append((seconds / max(compute, read / rate), seconds, compute, read))
                assert name == "fits" or resident_share(files) <= 0.5
            ratio, seconds, compute, read = map(statistics.median, zip(*results[2:], strict=True))
            print(
                f"{count} tokens, {name}: {ratio:.2f} times the longer of computing and reading. {seconds:.1f} s "
                f"against {compute:.1f} s in memory, with {read / 1e9:.1f} GB read at {rate / 1e9:.2f} GB/s.",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="nl4")
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--steps", type=int, default=5)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), **vars(parser.parse_args()))
