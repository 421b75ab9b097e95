"""DeepSpeed without an accelerator. It runs over gloo as it is; only Accelerate's view of the job needs to change."""

import os
from typing import Any

from accelerate.utils import DistributedType, parse_flag_from_env


def with_gloo(backend: str | None, kind: Any) -> tuple[str | None, Any]:
    """Upstream finds no backend for these ranks, so each would count itself as the only one."""
    is_rank = int(os.environ.get("LOCAL_RANK", "-1")) != -1
    if backend is None and is_rank and parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return "gloo", DistributedType.MULTI_CPU
    return backend, kind


def require_all_processes(accelerator: Any) -> None:
    if (started := int(os.environ.get("WORLD_SIZE", "1"))) > 1 and accelerator.num_processes == 1:
        raise ValueError(
            f"{started} processes were started for DeepSpeed, but Accelerate was set up to run this one alone. Start "
            "the job with `accelerate launch --use_deepspeed`, or make the `Accelerator` before any `PartialState`."
        )
