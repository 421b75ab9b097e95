"""Choosing the fastest settings with which a job fits a machine, and writing them as a launch command."""

import dataclasses
import itertools
import shlex
from collections.abc import Collection, Mapping
from typing import Any

import torch

from accelerate_kt.cli.estimate.memory import Estimate, Job, estimate
from accelerate_kt.cli.estimate.shape import Shape
from accelerate_kt.fsdp2.cpu import lacks_accelerator
from accelerate_kt.quantization.registry import QUANTIZERS, bytes_per_weight
from accelerate_kt.utils.limits import host_memory

_CACHE = "expert-cache"
RETAIN = '{"cpu": "retain"}'


@dataclasses.dataclass(frozen=True)
class Machine:
    """A machine's bytes of host memory, and those of each of its GPUs."""

    host: float
    gpus: tuple[float, ...]

    def shortfall(self, job: Job, needs: Estimate) -> str | None:
        """Return why the job does not fit this machine, or None if it does."""
        if 0 < len(self.gpus) < job.local_ranks:
            return f"needs {job.local_ranks} GPUs"
        lacks = {
            "host": needs.host_needed > self.host,
            "GPU": any(needs.gpu_needed > size for size in self.gpus[: job.local_ranks]),
        }
        short = " and ".join(name for name, is_short in lacks.items() if is_short)
        return f"too little {short} memory" if short else None


def this_machine() -> Machine:
    """Measure the memory that this process may use."""
    host = host_memory()
    if lacks_accelerator():
        return Machine(host, ())
    backend = torch.get_device_module()
    return Machine(host, tuple(backend.get_device_properties(i).total_memory for i in range(backend.device_count())))


def fastest(shape: Shape, job: Job, machine: Machine, fixed: Collection[str] = ()) -> Job | None:
    """Return the job with the least costly savings that make it fit, or None. The `fixed` fields stay as they are.

    The savings are ranked by what each adds to a step, not by a measurement. Experts are quantized only if they would
    not fit in memory otherwise, since that changes the model.
    """
    if job.kt_expert_cache:  # which costs nothing while the experts fit, so it is no reason to quantize them
        best = fastest(shape, dataclasses.replace(job, kt_expert_cache=None), machine, fixed)
        return best and dataclasses.replace(best, kt_expert_cache=job.kt_expert_cache)
    has_gpu, off_or_on = bool(machine.gpus), [False, True]
    smaller = [name for name in ("int8", "nl4") if QUANTIZERS[name].bytes_per_weight < 0.9 * _expert_bytes(shape, job)]
    formats = [job.kt_expert_weight_format, *([] if "kt_expert_weight_format" in fixed else smaller)]
    # From disk, the smallest format is the fastest.
    storages = [*((None, format) for format in formats), (_CACHE, formats[-1])]
    choices: dict[str, list[Any]] = {  # the most costly first
        "kt_expert_device": ["auto", "cpu"] if has_gpu else ["cpu"],
        "kt_offload_dense": off_or_on if has_gpu else [False],
        "gradient_checkpointing": off_or_on,
        "retains": [True, False],
        "offload_activations": off_or_on if has_gpu else [False],
        "chunked_loss": off_or_on,
    }
    choices |= {name: [getattr(job, name)] for name in choices if name in fixed}
    if not job.has_frozen_experts:
        storages = storages[:1]
    if job.mode == "full" and job.optim == "adamw" and "kt_expert_optimizer" not in fixed:
        choices = {"kt_expert_optimizer": ["exact", "lean"]} | choices  # it changes the results, if little
    for (cache, format), *values in itertools.product(storages, *choices.values()):
        changes = dict(zip(choices, values, strict=True))
        other = dataclasses.replace(job, kt_expert_cache=cache, kt_expert_weight_format=format, **changes)
        is_meaningful = other.gradient_checkpointing or not other.offload_activations
        if is_meaningful and machine.shortfall(other, estimate(shape, other, has_gpu)) is None:
            return dataclasses.replace(other, retains=other.retains and other.gradient_checkpointing)
    return None


def _expert_bytes(shape: Shape, job: Job) -> float:
    return bytes_per_weight(job.expert_format(shape))


def launch_command(job: Job) -> str:
    """Return the command that starts the job on each machine."""
    flags = {
        "num_processes": job.ranks,
        "num_machines": job.machines > 1 and job.machines,
        "machine_rank": job.machines > 1 and "NUMBER",
        "main_process_ip": job.machines > 1 and "ADDRESS",
        "kt_expert_device": job.kt_expert_device != "cpu" and job.kt_expert_device,
        "kt_expert_weight_format": job.kt_expert_weight_format,
        "kt_num_gpu_experts": job.kt_num_gpu_experts,
        "kt_expert_cache": job.kt_expert_cache,
        "kt_offload_dense": job.kt_offload_dense,
        "kt_activation_policy": job.retains and RETAIN,
        "kt_expert_optimizer": job.is_lean and "lean",
        "kt_trainable_experts": job.kt_trainable_experts or (job.trainable_share and "JSON"),
    }
    return f"accelerate launch --use_kt {as_flags(flags)} train.py"


def as_flags(values: Mapping[str, object]) -> str:
    """Write the values that are set as command-line flags."""
    flags = [[f"--{name}"] if value is True else [f"--{name}", str(value)] for name, value in values.items() if value]
    return shlex.join(itertools.chain(*flags))


def script_settings(job: Job) -> list[str]:
    """Return what the script itself must do, in the words of `TrainingArguments`."""
    settings = {
        "activation_checkpointing=True": job.gradient_checkpointing,
        'activation_checkpointing_kwargs={"offload": True}': job.offload_activations,
        "accelerate_kt.chunk_loss(model)": job.chunked_loss,
        f'optim="{job.optim}"': job.optim != "adamw",
    }
    return [text for text, applies in settings.items() if applies]
