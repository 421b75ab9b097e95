"""Patches for DeepSpeed's engine, applied when it is about to get a quantised model."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from accelerate_kt.patching.patch import apply, around, patches_in
from accelerate_kt.quantized.state import with_scales
from accelerate_kt.quantized.zero import as_integers

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"


@functools.cache
def patch_deepspeed() -> None:
    apply(patches_in(sys.modules[__name__]), aliases_in="deepspeed.runtime.engine")


@around(
    _ENGINE,
    "_configure_distributed_model",
    why="It casts packed weights and FP8 scales as if they were numbers.",
    until="DeepSpeed leaves quantised weights alone.",
)
def configure_model(original: Callable[..., None], self: Any, model: nn.Module) -> None:
    with as_integers(model):
        original(self, model)


@around(
    _ENGINE,
    "_zero3_consolidated_16bit_state_dict",
    why="It gathers parameters and buffers, and a 4-bit weight's scales are neither.",
    until="DeepSpeed asks each module for its state.",
)
def consolidated_state_dict(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    return with_scales(original(self, *args, **kwargs), self.module)
