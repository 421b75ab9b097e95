"""What this machine has, and whether a job fits it."""

from dataclasses import dataclass

import torch

from accelerate_kt.cli.estimate.memory import Estimate, Job
from accelerate_kt.fsdp2.cpu import lacks_accelerator
from accelerate_kt.utils.limits import host_memory


@dataclass(frozen=True)
class Machine:
    host: float
    gpus: tuple[int, ...]

    def shortfall(self, job: Job, needs: Estimate) -> str | None:
        """Why the job does not fit."""
        if 0 < len(self.gpus) < job.local_ranks:
            return f"needs {job.local_ranks} GPUs"
        lacks = {
            "host": needs.host_needed > self.host,
            "GPU": any(needs.gpu_needed > size for size in self.gpus[: job.local_ranks]),
        }
        short = " and ".join(name for name, is_short in lacks.items() if is_short)
        return f"too little {short} memory" if short else None


def this_machine() -> Machine:
    host = host_memory()
    if lacks_accelerator():
        return Machine(host, ())
    backend = torch.get_device_module()
    return Machine(host, tuple(backend.get_device_properties(i).total_memory for i in range(backend.device_count())))
