"""Comparing an estimate with a machine, in the tables that `accelerate-kt estimate` prints."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

from accelerate_kt.cli.estimate.memory import DTYPES, MODES, Estimate, Job, estimate
from accelerate_kt.cli.estimate.plan import RETAIN, Machine, as_flags, fastest, launch_command, script_settings
from accelerate_kt.cli.estimate.shape import Shape
from accelerate_kt.quantization.registry import format_name

_COLUMNS = ("Host", "Each GPU", "Host, no GPU")
_PARTS = ("Experts", "Other weights", "Gradients and optimizer", "Activations", "Streaming", "Python and libraries")
_UNCOUNTED = (
    "This model has recurrent layers or eager attention. Without fused kernels for them, activations can be many "
    "times larger than shown. Gradient checkpointing limits that to one layer."
)


def report(name: str, shape: Shape, job: Job, machine: Machine, fixed: Collection[str] = ()) -> str:
    """Return the text that `accelerate-kt estimate` prints. The plan keeps the job's `fixed` fields."""
    experts = sum(layer.weights.count for layer in shape.experts)
    gpus = f"GPUs of {', '.join(map(_gb, machine.gpus))}" if machine.gpus else "no GPU"
    here = estimate(shape, job, bool(machine.gpus))
    shortfall = machine.shortfall(job, here)
    paragraphs = (
        f"{name}: {experts / 1e9:,.2f}B weights in {len(shape.experts)} layers of experts, and "
        f"{shape.dense.count / 1e9:,.2f}B others.\nThe machine: {_gb(machine.host)} of host memory, and {gpus}.",
        f"For {_flags(job)}:",
        _breakdown_table(shape, job),
        f"This job {f'does not fit: {shortfall}' if shortfall else 'fits'}.",
        _alternatives_table(shape, job, machine),
        _plan(shape, job, machine, fixed),
        *(() if shape.has_fused_attention else (_UNCOUNTED,)),
    )
    return "\n\n".join(paragraphs)


def _plan(shape: Shape, job: Job, machine: Machine, fixed: Collection[str]) -> str:
    if (best := fastest(shape, job, machine, fixed)) is None:
        return "No settings make this job fit. Use fewer tokens in one pass, LoRA, chosen experts, or more memory."
    needs = estimate(shape, best, bool(machine.gpus))
    places = {"on the host": needs.host_needed, "on each GPU": needs.gpu_needed, "on a fast disk": needs.disk}
    lines = [
        f"The fastest settings that fit need {', '.join(f'{_gb(size)} {at}' for at, size in places.items() if size)}:",
        f"  {launch_command(best)}",
    ]
    if settings := script_settings(best):
        lines += ["In the script, unless its trainer does so by default:", *(f"  {each}" for each in settings)]
    return "\n".join(lines)


def _flags(job: Job) -> str:
    values = dataclasses.asdict(job)
    values["kt_activation_policy"] = values.pop("retains") and RETAIN
    return as_flags(values)


def _breakdown_table(shape: Shape, job: Job) -> str:
    """Tabulate what the job's memory is used for, with and without a GPU."""
    with_gpu, without_gpu = estimate(shape, job, has_gpu=True), estimate(shape, job, has_gpu=False)
    rows = [(name, with_gpu.host.get(name), with_gpu.gpu.get(name), without_gpu.host.get(name)) for name in _PARTS]
    rows = [row for row in rows if any(size is not None for size in row[1:])]
    rows += [
        ("Peak in training", with_gpu.training, with_gpu.gpu_needed, without_gpu.training),
        ("Peak in loading", with_gpu.loading, None, without_gpu.loading),
        ("Needed", *_needs(with_gpu, without_gpu)),
    ]
    return _table([("", *_COLUMNS), *((name, *map(_gb, sizes)) for name, *sizes in rows)], numbers=range(1, 4))


def _alternatives_table(shape: Shape, job: Job, machine: Machine) -> str:
    """Tabulate the memory for other modes, dtypes and expert formats, and whether each fits the machine."""
    # fp16 takes about what bf16 does, so it is shown only for those who use it.
    dtypes = [name for name in DTYPES if name != ("bf16" if job.dtype == "fp16" else "fp16")]
    rows: list[Sequence[str]] = [("Mode", "Dtype", "Checkpointing", "Experts", *_COLUMNS, "Fits")]
    for mode, dtype, checkpointing in itertools.product(MODES, dtypes, (False, True)):
        base = dataclasses.replace(job, mode=mode, dtype=dtype, gradient_checkpointing=checkpointing)
        # Quantized formats are shown for the job's own dtype only, to keep the table short.
        formats = (
            [None, "int8", "nl4", job.kt_expert_weight_format] if dtype == job.dtype else [job.kt_expert_weight_format]
        )
        others = [dataclasses.replace(base, kt_expert_weight_format=name) for name in formats]
        by_name = {format_name(other.expert_format(shape)): other for other in others}
        if not base.has_frozen_experts:
            optimizers = {"fp32": "exact"} | ({"lean": "lean"} if job.optim == "adamw" else {})
            by_name = {name: dataclasses.replace(base, kt_expert_optimizer=each) for name, each in optimizers.items()}
        for name, other in by_name.items():
            with_gpu, without_gpu = estimate(shape, other, has_gpu=True), estimate(shape, other, has_gpu=False)
            shortfall = machine.shortfall(other, with_gpu if machine.gpus else without_gpu)
            sizes, verdict = map(_gb, _needs(with_gpu, without_gpu)), f"no: {shortfall}" if shortfall else "yes"
            rows.append((mode, dtype, "on" if checkpointing else "off", name, *sizes, verdict))
    return _table(rows, numbers=range(4, 7))


def _needs(with_gpu: Estimate, without_gpu: Estimate) -> tuple[float, float, float]:
    return with_gpu.host_needed, with_gpu.gpu_needed, without_gpu.host_needed


def _gb(size: float | None) -> str:
    return "" if size is None else f"{size / 1e9:,.1f} GB"


def _table(rows: Sequence[Sequence[str]], numbers: range) -> str:
    formats = [
        f"{'>' if index in numbers else '<'}{max(map(len, column))}"
        for index, column in enumerate(zip(*rows, strict=True))
    ]
    return "\n".join("   ".join(map(format, row, formats)).rstrip() for row in rows)
