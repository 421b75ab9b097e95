"""DeepSpeed without an accelerator. It runs over gloo as it is; only Accelerate's view of the job needs to change."""

import os
from typing import TYPE_CHECKING

from accelerate.utils import DistributedType, parse_flag_from_env

if TYPE_CHECKING:
    from accelerate import Accelerator


def with_gloo(backend: str | None, kind: DistributedType) -> tuple[str | None, DistributedType]:
    """Choose gloo for DeepSpeed's ranks where upstream finds no backend, and each would think itself the only one."""
    is_rank = int(os.environ.get("LOCAL_RANK", "-1")) != -1
    if backend is None and is_rank and parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return "gloo", DistributedType.MULTI_CPU
    return backend, kind


def require_all_processes(accelerator: "Accelerator") -> None:
    """Refuse a DeepSpeed job in which Accelerate sees only one of several started processes."""
    if (started := int(os.environ.get("WORLD_SIZE", "1"))) > 1 and accelerator.num_processes == 1:
        raise ValueError(
            f"{started} processes were started for DeepSpeed, but Accelerate was set up to run this one alone. Start "
            "the job with `accelerate launch --use_deepspeed`, or make the `Accelerator` before any `PartialState`."
        )
