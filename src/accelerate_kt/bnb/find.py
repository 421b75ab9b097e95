"""Finding quantized weights, without importing the libraries that made them."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from accelerate_kt.patching.checks import marker


def four_bit_layers(model: nn.Module) -> dict[str, Any]:
    """bitsandbytes' 4-bit layers by name, except those whose weight is hidden at the moment."""
    kind = getattr(sys.modules.get("bitsandbytes.nn.modules"), "Linear4bit", ())
    return {
        name: module for name, module in model.named_modules() if isinstance(module, kind) and module.weight is not None
    }


def is_quantized(model: nn.Module) -> bool:
    return bool(four_bit_layers(model)) or any(
        _is_one_byte_weight(marker(p, "_local_tensor", p)) for p in model.parameters()
    )


def coded_tensors(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where the tensors are that mean something else once cast: packed bytes, FP8 weights, and their scales."""
    places = [(layer, "weight") for layer in four_bit_layers(model).values()]
    for module in model.modules():
        if any(map(_is_one_byte_weight, module.parameters(recurse=False))) and (module, "weight") not in places:
            tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            places += [(module, name) for name, tensor in tensors if _is_one_byte_weight(tensor) or "scale" in name]
    return places


def _is_one_byte_weight(tensor: Tensor) -> bool:
    # A subclass, such as torchao's, brings its own support for sharding.
    is_plain = type(tensor) in (nn.Parameter, Tensor)
    return is_plain and tensor.element_size() == 1 and tensor.dtype != torch.bool and tensor.ndim > 1
