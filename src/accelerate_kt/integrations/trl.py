"""Patches for TRL, applied when an `Accelerator` with KT is made beside it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from accelerate_kt.patching.patch import apply, around, patches_in
from accelerate_kt.prepare import prepare_reference


@functools.cache
def patch_trl() -> None:
    apply(patches_in(sys.modules[__name__]), aliases_in="trl")


@around(
    "trl.models.utils",
    "prepare_fsdp",
    why="TRL shards a reference model by itself, which would put its experts on the GPUs.",
    until="TRL gives its reference models to `prepare`.",
)
def prepare_fsdp(original: Callable[..., nn.Module], model: nn.Module, accelerator: Any) -> nn.Module:
    if accelerator.state.kt_config is not None and accelerator.is_fsdp2:
        model = prepare_reference(accelerator, model)
    return original(model, accelerator)  # which leaves a sharded model as it is
