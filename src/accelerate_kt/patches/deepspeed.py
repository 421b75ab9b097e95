"""Patches for DeepSpeed's engine, applied when it is about to get a quantized model."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from accelerate_kt.bnb.find import quantized_tensors
from accelerate_kt.bnb.layers import freeze
from accelerate_kt.bnb.state_dict import with_scales
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.patching.requirements import Feature

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"


@functools.cache
def apply_patches() -> None:
    require(Feature.ZERO)
    apply_module(__name__, aliases_in="deepspeed.runtime.engine", feature=Feature.ZERO)


@around(
    _ENGINE,
    "_configure_distributed_model",
    why="It casts packed weights and FP8 scales as if they were numbers.",
    until="DeepSpeed leaves quantized weights alone.",
)
def configure_model(original: Original, self: "DeepSpeedEngine", model: nn.Module) -> None:
    with _as_integers(model):
        original(self, model)


@contextmanager
def _as_integers(model: nn.Module) -> Iterator[None]:
    """View quantized tensors as bytes inside the block. DeepSpeed casts every float, and leaves integers alone."""
    places = [place for place in quantized_tensors(model) if not hasattr(getattr(*place), "ds_id")]
    tensors = [getattr(*place) for place in places]
    specs = [(tensor.dtype, tensor.shape) for tensor in tensors]
    freeze(tensors)
    for tensor in tensors:
        tensor.data = tensor.data.reshape(-1).view(torch.uint8)
    try:
        yield
    finally:
        for place, (dtype, shape) in zip(places, specs, strict=True):
            tensor = getattr(*place)
            tensor.data = tensor.data.view(dtype).view(shape)


@around(
    _ENGINE,
    "_zero3_consolidated_16bit_state_dict",
    why="It gathers parameters and buffers, and a 4-bit weight's scales are neither.",
    until="DeepSpeed asks each module for its state.",
)
def consolidated_state_dict(
    original: Original, self: "DeepSpeedEngine", *args: Any, **kwargs: Any
) -> dict[str, torch.Tensor] | None:
    return with_scales(original(self, *args, **kwargs), self.module)
