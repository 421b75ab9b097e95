"""The engine beside its peers, and each target. Writes benchmark.md and benchmark.png. It needs Linux and 20 GB."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

import accelerate_kt_doctor
from accelerate_kt.cli.estimate.memory import Job
from accelerate_kt.kernels.precision import compute_type
from random_models import OLMOE, save_random
from training import Run, fastest_stock, measure

HERE = Path(__file__).parent
KT_KERNEL = HERE.parent / ".venv-downstream" / "bin" / "python"
HAS_BF16 = compute_type(torch.bfloat16) == torch.bfloat16
TYPES = ["fp32", *["bf16"] * HAS_BF16]


class Row(NamedTuple):
    work: str
    ours: str
    peer: str
    ratio: float
    target: float | None = None
    is_limit: bool = False  # the target is an upper one

    @property
    def margin(self):
        return self.target / self.ratio if self.is_limit else self.ratio / self.target

    def __str__(self):
        aim = "" if self.target is None else f"{'≤' if self.is_limit else '≥'} {self.target:g}"
        verdict = "" if self.target is None or self.margin >= 1 else " (missed)"
        return f"| {self.work} | {self.ours} | {self.peer} | **{self.ratio:.2f}** | {aim}{verdict} |"


runs = {}  # ours, to compare with the estimate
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


def step(run, target, pairs=1):
    """Of several pairs of runs, the one with the median ratio."""
    theirs, name = stock(run)
    timed = [(theirs, ours(run)), *((measure(run, name), measure(run)) for _ in range(pairs - 1))]
    ratios = [theirs.seconds / own.seconds for theirs, own in timed]
    theirs, own = timed[ratios.index(ratio := statistics.median_low(ratios))]
    # `grouped_mm` ignores autocast, and a truncated model's loss falls so steeply that this changes its course.
    compared = 1 if run.has_masters and name == "grouped_mm" else None
    torch.testing.assert_close(own.losses[:compared], theirs.losses[:compared], rtol=0.03, atol=0)
    peer = f"stock, `{name}`: {theirs.seconds:.1f} s"
    spread = f" (pairs: {min(ratios):.2f} to {max(ratios):.2f})" * (pairs > 1)
    return Row(f"Speed of a step: {name_of(run)}{spread}", f"{own.seconds:.1f} s", peer, ratio, target)


def lora():
    for dtype in TYPES:
        yield step(Run(Job(dtype=dtype, tokens=256)), 3)
        for checkpointing in (False, True):
            yield step(Run(Job(dtype=dtype, gradient_checkpointing=checkpointing), steps=2), 2)


def full():
    """Its lead is no larger than a shared machine's drift, so one pair of runs cannot tell."""
    return (step(Run(Job("full", dtype), layers=8, steps=5), 1.2, pairs=3) for dtype in TYPES)


def memory():
    theirs, _ = stock(Run(Job(dtype="fp32", tokens=256)))
    for form, target in ((None, 0.4), ("int4", 0.3)):
        own = ours(Run(Job(dtype="fp32", tokens=256, kt_expert_weight_format=form)))
        work = f"Peak memory: 256 tokens, fp32, {form or 'bf16'} experts"
        yield Row(work, gb(own.peak), f"stock: {gb(theirs.peak)}", own.peak / theirs.peak, target, True)


def ranks():
    one, two = (ours(Run(Job(dtype=TYPES[-1], tokens=1024 // n, ranks=n), steps=5)).seconds for n in (1, 2))
    yield Row(
        f"Speed of two ranks: 1,024 tokens, {TYPES[-1]}", f"{two:.1f} s", f"one rank: {one:.1f} s", one / two, 0.8
    )


def large_model():
    with tempfile.TemporaryDirectory() as folder:
        save_random(OLMOE, Path(folder))
        run = Run(Job(dtype=TYPES[-1], tokens=256, kt_expert_weight_format="int4"), model=folder, steps=2)
        own, estimated = measure(run), run.estimated()
        yield Row(f"Peak memory: {name_of(run)}", gb(own.peak), "9 GB", own.peak / 9e9, 1, True)
    yield Row("Peak while it loads", gb(own.loading), f"loaded: {gb(own.loaded)}", own.loading / own.loaded, 1.15, True)
    yield Row("Its estimate's error", gb(estimated), gb(own.peak), abs(estimated / own.peak - 1), 0.15, True)


def estimates():
    for run, own in {run._replace(steps=0): own for run, own in runs.items()}.items():
        error = abs((estimated := run.estimated()) / own.peak - 1)
        yield Row(f"Estimate's error: {name_of(run)}", gb(estimated), f"measured: {gb(own.peak)}", error, 0.15, True)


def one_layer(*flags, by="tokens", python=sys.executable, **variables):
    command = [python, HERE / "expert_layer.py", "--dtype", "bfloat16" if HAS_BF16 else "float32", *map(str, flags)]
    output = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True).stdout
    return {figures[by]: figures for figures in json.loads(output[output.index('[{"') :].split("\n")[0])}


def layer():
    def rate(work, figures, target=None):
        speeds = (f"{figures[name] / 1e9:.0f} GFLOP/s" for name in ("rate", "gemm"))
        return Row(work, next(speeds), f"GEMM: {next(speeds)}", figures["rate"] / figures["gemm"], target)

    def time(work, own, peer, theirs, target, is_limit=False):
        ratio = own["seconds"] / theirs["seconds"]
        peer = f"{peer}: {theirs['seconds']:.2f} s"
        return Row(work, f"{own['seconds']:.2f} s", peer, ratio if is_limit else 1 / ratio, target, is_limit)

    plain = one_layer("--tokens", 256, 410, 4096, "--profile")
    yield rate("One layer, 4,096 tokens", plain[4096], 0.7)
    yield Row("Share of its time in GEMMs", "", "", plain[4096]["share"])
    yield rate("The same on torch's kernels", one_layer("--tokens", 4096, "--steps", 3, CXX="false")[4096])
    forms = one_layer("--tokens", 4096, "--forms", "bf16", "int8", "int4", by="form")
    for form in ("int8", "int4"):
        yield time(f"Time of one layer: 4,096 tokens, {form}", forms[form], "bf16", forms["bf16"], 1.2, True)
    if HAS_BF16 and KT_KERNEL.exists():
        theirs = one_layer("--engine", "kt-kernel", "--steps", 3, python=KT_KERNEL)
        for tokens, target in ((4096, 1.25), (256, 1)):
            yield time(f"Speed of one layer: {tokens:,} tokens", plain[tokens], "kt-kernel", theirs[tokens], target)
    small = one_layer("--tokens", 410, "--experts", 13)[410]
    for work, before, after in (("tokens", plain[410], plain[4096]), ("experts", small, plain[410])):
        yield time(f"Time for ten times the {work}", after, "before", before, 10, True)
        sizes = gb(after["added"]), f"before: {gb(before['added'])}"
        yield Row(f"Memory for ten times the {work}", *sizes, after["added"] / before["added"], 10, True)


def plot(rows, title, file):
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.target and "stimate" not in row.work]
    figure = Figure(figsize=(10, 1.5 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if row.margin >= 1 else "tab:red" for row in rows]
    bars = axes.barh([row.work for row in rows], [row.margin for row in rows], color=colors)
    axes.bar_label(
        bars, [f"{row.ratio:.2f} ({'≤' if row.is_limit else '≥'} {row.target:g})" for row in rows], padding=3
    )
    axes.axvline(1, color="black")
    axes.set(xlabel="Times better than the target", xmargin=0.2)
    figure.suptitle(title, fontsize=10)
    figure.savefig(file, dpi=80)


def main():
    parts = {part.__name__: part for part in (full, ranks, lora, memory, estimates, large_model, layer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--output", type=Path, default=Path("output"))
    arguments = parser.parse_args()
    title = f"{accelerate_kt_doctor.machine({})['CPU']}; torch {torch.__version__}"
    lines, rows = [title, "", "| Work | Ours | Against | Ratio | Target |", "|---" * 5 + "|"], []
    print(*lines, sep="\n")
    for row in (row for name in arguments.only for row in parts[name]()):
        print(row, flush=True)
        rows.append(row)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "benchmark.md").write_text("\n".join([*lines, *map(str, rows), ""]), "utf-8")
    plot(rows, title, arguments.output / "benchmark.png")


if __name__ == "__main__":
    main()
