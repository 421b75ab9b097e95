"""Measure speed and memory against baselines and targets, and update docs/benchmarks.md. It needs Linux and 16 GB."""

import argparse
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import accelerate_kt_doctor
import generation
from accelerate_kt.cli.estimate.memory import Job
from accelerate_kt.kernels.precision import compute_dtype
from many_cores import replay
from on_ranks import on_ranks
from random_models import OLMOE, save_random
from report import Result, plot, record
from training import UNSLOTH, Run, fastest_stock, measure

HERE = Path(__file__).parent
KT_KERNEL = HERE.parent / ".venv-downstream" / "bin" / "python"
LLAMA_CPP = HERE.parent / ".venv-llama-cpp"
HAS_BF16 = compute_dtype(torch.bfloat16) == torch.bfloat16
DTYPE, TORCH_DTYPE = ("bf16", "bfloat16") if HAS_BF16 else ("fp32", "float32")
SHORT = Run(Job(dtype=DTYPE, tokens=256), steps=3 if HAS_BF16 else 2)
# In fp32 a step takes stock code a minute, and 20 GB without checkpointing.
LONG = Run(Job(dtype=DTYPE, gradient_checkpointing=not HAS_BF16), steps=2 if HAS_BF16 else 1)

runs = {}  # our measurements so far, to compare with the estimate
stock = functools.cache(fastest_stock)


def ours(run):
    if run not in runs:
        runs[run] = measure(run)
    return runs[run]


def gb(size):
    return f"{size / 1e9:.2f} GB"


def name_of(run):
    job = run.job
    notes = [
        f"{job.tokens:,} tokens",
        job.dtype,
        job.kt_expert_weight_format and f"{job.kt_expert_weight_format} experts",
    ]
    notes += [job.gradient_checkpointing and "checkpointing", job.ranks > 1 and f"{job.ranks} ranks"]
    model = "OLMoE" if Path(run.model).is_dir() else "full fine-tuning" if job.mode == "full" else "LoRA"
    return ", ".join([model, *filter(None, notes)])


def step(run, target):
    (theirs, name), own = stock(run), ours(run)
    print(f"Stock uses `{name}`.")
    # `grouped_mm` ignores autocast, and a truncated model's loss falls so steeply that this changes its course.
    compared = 1 if run.has_masters and name == "grouped_mm" else None
    torch.testing.assert_close(own.losses[:compared], theirs.losses[:compared], rtol=0.03, atol=0)
    figures = f"{own.seconds:.1f} s vs {theirs.seconds:.1f} s"
    return Result(f"Step speed: {name_of(run)}", "Stock", theirs.seconds / own.seconds, f"≥ {target}", figures)


def memory_ratio(label, baseline, own, theirs, limit):
    return Result(label, baseline, own / theirs, f"≤ {limit}", f"{gb(own)} vs {gb(theirs)}")


def estimate_error(label, estimated, peak):
    error, figures = abs(estimated / peak - 1), f"{gb(estimated)} vs {gb(peak)}"
    return Result(f"Error of the memory estimate: {label}", "Measured", error, "≤ 0.15", figures)


def lora():
    yield step(SHORT, 3)
    yield step(LONG, 2)


def unsloth():
    if (UNSLOTH / ".ready").exists():
        for run, target in ((SHORT, "≥ 4"), (LONG, "≥ 3")):
            own, theirs = ours(run), measure(run, "unsloth")
            torch.testing.assert_close(own.losses, theirs.losses, rtol=0.03, atol=0)
            figures = f"{own.seconds:.1f} s vs {theirs.seconds:.1f} s"
            label = f"Step speed against Unsloth: {name_of(run)}"
            yield Result(label, "Unsloth", theirs.seconds / own.seconds, target, figures)


def generating():
    def result(label, baseline, own, theirs, target=""):
        return Result(label, baseline, own / theirs, target, f"{own:.1f} vs {theirs:.1f} tokens/s")

    ((adapted, plain),) = on_ranks(1, generation.on_the_engine, TORCH_DTYPE)
    yield result(f"Generation speed: expert adapters, {DTYPE}", "No adapters", adapted, plain, "≥ 0.85")
    if (LLAMA_CPP / generation.BENCH).exists():
        theirs, kind = generation.in_llama_cpp(LLAMA_CPP)
        print(f"llama.cpp uses {kind}.")
        yield result(f"Generation speed: no adapters, {DTYPE}", "llama.cpp", plain, theirs)


def many_cores():
    ((busy, outside),) = on_ranks(1, replay, 64, 1024, TORCH_DTYPE)
    yield Result("Simulated time of 64 threads in tasks", "Time in the kernel", busy, "≥ 0.9")
    yield Result("Time of one thread outside those tasks", "Whole layer", outside)


def full():
    yield step(Run(Job("full", DTYPE), layers=8), 1.2)


def memory():
    plain = Run(Job(dtype="fp32", tokens=256), steps=1) if HAS_BF16 else SHORT
    theirs, _ = stock(plain)
    for weight_format, limit in ((None, 0.4), ("int4", 0.3)):
        own = ours(plain._replace(job=dataclasses.replace(plain.job, kt_expert_weight_format=weight_format)))
        label = f"Peak memory: 256 tokens, fp32, {weight_format or 'bf16'} experts"
        yield memory_ratio(label, "Stock", own.peak, theirs.peak, limit)


def ranks():
    one, two = (ours(Run(Job(dtype=DTYPE, tokens=1024 // n, ranks=n), layers=8)).seconds for n in (1, 2))
    label = f"Speed of two ranks: 1,024 tokens, {DTYPE}"
    yield Result(label, "One rank", one / two, "≥ 0.8", f"{two:.1f} s vs {one:.1f} s")


def large_model():
    with tempfile.TemporaryDirectory() as folder:
        save_random(OLMOE, Path(folder))
        run = Run(Job(dtype=DTYPE, tokens=256, kt_expert_weight_format="int4"), model=folder, steps=2)
        own, estimated = measure(run), run.estimated()
        yield memory_ratio(f"Peak memory: {name_of(run)}", "A budget", own.peak, 9e9, 1)
    yield memory_ratio("Peak memory while OLMoE loads", "Once loaded", own.loading, own.loaded, 1.15)
    yield estimate_error("OLMoE", estimated, own.peak)


def estimates():
    """Compare `estimate` with the peak of every job that the earlier parts ran, and report the largest error."""
    errors = []
    for run, own in {run._replace(steps=0): own for run, own in runs.items()}.items():
        errors.append(estimate_error("worst Granite job", run.estimated(), own.peak))
        print(f"Error of the estimate for {name_of(run)}: {errors[-1].cell}")
    if errors:
        yield max(errors, key=lambda error: error.ratio)


def one_layer(*flags, by="tokens", python=sys.executable, **variables):
    command = [python, HERE / "expert_layer.py", "--dtype", TORCH_DTYPE, *map(str, flags)]
    output = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True).stdout
    return {figures[by]: figures for figures in json.loads(output[output.index('[{"') :].split("\n")[0])}


def layer():
    def share_of_limit(label, own, target=""):
        """Compare the layer with the dense GEMM's rate or with memory's bandwidth, whichever limits it more."""
        pairs = (own["rate"], own["gemm"], "GFLOP/s"), (own["reading"], own["bandwidth"], "GB/s")
        reached, limit, unit = max(pairs, key=lambda pair: pair[0] / pair[1])
        return Result(
            label, "GEMM or memory", reached / limit, target, f"{reached / 1e9:.0f} vs {limit / 1e9:.0f} {unit}"
        )

    def timing(label, baseline, own, theirs, target):
        """Report a time ratio for an upper limit, and a speedup for a lower one."""
        ratio, figures = own["seconds"] / theirs["seconds"], f"{own['seconds']:.2f} s vs {theirs['seconds']:.2f} s"
        return Result(label, baseline, ratio if target.startswith("≤") else 1 / ratio, target, figures)

    plain = one_layer("--tokens", 256, 410, 4096, "--profile")
    for tokens, target in ((4096, "≥ 0.88"), (256, "≥ 0.75")):
        yield share_of_limit(f"Layer speed against its limit: {tokens:,} tokens", plain[tokens], target)
    single = one_layer("--tokens", 1, "--formats", "bf16", "int4", by="format")
    for name, target in (("bf16", "≥ 0.7"), ("int4", "≥ 0.5")):
        yield share_of_limit(f"Layer speed against its limit: one token, forward, {name}", single[name], target)
    yield Result("Layer time in grouped GEMMs", "Whole layer", plain[4096]["share"])
    uncompiled = one_layer("--tokens", 4096, "--steps", 2, CXX="false")[4096]
    yield share_of_limit("Layer speed against its limit: 4,096 tokens, no compiler", uncompiled)
    formats = one_layer("--tokens", 4096, "--steps", 3, "--formats", "bf16", "int8", "int4", by="format")
    for name in ("int8", "int4"):
        yield timing(f"Layer time: 4,096 tokens, {name}", "bf16 experts", formats[name], formats["bf16"], "≤ 1.2")
    if HAS_BF16 and KT_KERNEL.exists():
        theirs = one_layer("--engine", "kt-kernel", "--steps", 3, python=KT_KERNEL)
        for tokens, target in ((4096, "≥ 1.25"), (256, "≥ 1")):
            yield timing(f"Layer speed: {tokens:,} tokens", "kt-kernel", plain[tokens], theirs[tokens], target)
    few = one_layer("--tokens", 410, "--experts", 13)[410]
    for unit, count, small, large in (("tokens", 410, plain[410], plain[4096]), ("experts", 13, few, plain[410])):
        baseline = f"{count} {unit}"
        yield timing(f"Layer time: ten times the {unit}", baseline, large, small, "≤ 10")
        yield memory_ratio(f"Layer memory: ten times the {unit}", baseline, large["added"], small["added"], 10)


def main():
    steps = full, ranks, lora, unsloth, memory, estimates, large_model
    parts = {part.__name__: part for part in (*steps, layer, generating, many_cores)}
    cpu = accelerate_kt_doctor.machine({})["CPU"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--machine", default=cpu, help="the table's column to fill or add; default: the CPU's name")
    arguments = parser.parse_args()
    print(f"{cpu}; torch {torch.__version__}")
    for result in (result for name in arguments.only for result in parts[name]()):
        print(f"{result.measure}: {result.cell}", flush=True)
        record(result, arguments.machine)
    plot()


if __name__ == "__main__":
    main()
