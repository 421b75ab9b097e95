"""The text that `accelerate-kt estimate` prints."""

import dataclasses
import itertools
from collections.abc import Sequence

from accelerate_kt.cli.estimate.machine import Machine
from accelerate_kt.cli.estimate.memory import DTYPES, MODES, Estimate, Job, estimate
from accelerate_kt.cli.estimate.shape import Shape
from accelerate_kt.moe.weights.states import format_name
from accelerate_kt.quantization.registry import ENCODABLE

_COLUMNS = ("Host", "Each GPU", "Host, no GPU")
_PARTS = ("Experts", "Other weights", "Gradients and AdamW", "Activations", "Streaming", "Python and libraries")
_UNCOUNTED = (
    "This model has recurrent layers or eager attention. Without fused kernels for them, activations can be many "
    "times larger than shown. Gradient checkpointing limits that to one layer."
)


def report(name: str, shape: Shape, job: Job, machine: Machine) -> str:
    experts = sum(layer.weights.count for layer in shape.experts)
    gpus = f"GPUs of {', '.join(map(_gb, machine.gpus))}" if machine.gpus else "no GPU"
    here = estimate(shape, job, bool(machine.gpus))
    shortfall = machine.shortfall(job, here)
    paragraphs = (
        f"{name}: {experts / 1e9:,.2f}B weights in {len(shape.experts)} layers of experts, and "
        f"{shape.dense.count / 1e9:,.2f}B others.\nThis machine: {_gb(machine.host)} of host memory, and {gpus}.",
        " ".join(["For", *_flags(job)]) + ":",
        _parts(shape, job),
        f"This job {f'does not fit: {shortfall}' if shortfall else 'fits'}.",
        _choices(shape, job, machine),
        *(() if shape.has_fused_attention else (_UNCOUNTED,)),
    )
    return "\n\n".join(paragraphs)


def _flags(job: Job) -> list[str]:
    values = dataclasses.asdict(job).items()
    return [f"--{name}" if value is True else f"--{name} {value}" for name, value in values if value]


def _parts(shape: Shape, job: Job) -> str:
    split, alone = estimate(shape, job, has_gpu=True), estimate(shape, job, has_gpu=False)
    rows = [(name, split.host.get(name), split.gpu.get(name), alone.host.get(name)) for name in _PARTS]
    rows = [row for row in rows if any(size is not None for size in row[1:])]
    rows += [
        ("Peak in training", split.training, split.gpu_needed, alone.training),
        ("Peak in loading", split.loading, None, alone.loading),
        ("Needed", *_needs(split, alone)),
    ]
    return _table([("", *_COLUMNS), *((name, *map(_gb, sizes)) for name, *sizes in rows)], numbers=range(1, 4))


def _choices(shape: Shape, job: Job, machine: Machine) -> str:
    # fp16 takes about what bf16 does, so it is listed only for those who use it.
    dtypes = [name for name in DTYPES if name != ("bf16" if job.dtype == "fp16" else "fp16")]
    rows: list[Sequence[str]] = [("Mode", "Dtype", "Checkpointing", "Experts", *_COLUMNS, "Fits here")]
    for mode, dtype, checkpointing in itertools.product(MODES, dtypes, (False, True)):
        base = dataclasses.replace(job, mode=mode, dtype=dtype, gradient_checkpointing=checkpointing)
        # Narrowing goes with the job's own type, to keep the table short.
        formats = (
            [None, *ENCODABLE, job.kt_expert_weight_format] if dtype == job.dtype else [job.kt_expert_weight_format]
        )
        others = [dataclasses.replace(base, kt_expert_weight_format=name) for name in formats]
        by_name = (
            {"fp32": base} if mode == "full" else {format_name(other.expert_form(shape)): other for other in others}
        )
        for name, other in by_name.items():
            split, alone = estimate(shape, other, has_gpu=True), estimate(shape, other, has_gpu=False)
            shortfall = machine.shortfall(other, split if machine.gpus else alone)
            sizes, verdict = map(_gb, _needs(split, alone)), f"no: {shortfall}" if shortfall else "yes"
            rows.append((mode, dtype, "on" if checkpointing else "off", name, *sizes, verdict))
    return _table(rows, numbers=range(4, 7))


def _needs(split: Estimate, alone: Estimate) -> tuple[float, float, float]:
    return split.host_needed, split.gpu_needed, alone.host_needed


def _gb(size: float | None) -> str:
    return "" if size is None else f"{size / 1e9:,.1f} GB"


def _table(rows: Sequence[Sequence[str]], numbers: range) -> str:
    formats = [
        f"{'>' if index in numbers else '<'}{max(map(len, column))}"
        for index, column in enumerate(zip(*rows, strict=True))
    ]
    return "\n".join("   ".join(map(format, row, formats)).rstrip() for row in rows)
