"""Finding quantized weights, without importing the libraries that made them."""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accelerate_kt.patching.checks import marker

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Linear4bit

    class FourBitLayer(Linear4bit):
        """A `Linear4bit`, with the types that its attributes have while we handle it."""

        weight: Any  # a `Params4bit`, a plain parameter or a DTensor, depending on the step of `prepare`
        quant_state: QuantState
        _parameters: dict[str, Any]  # may hold a plain tensor in place of the bias


def four_bit_layers(model: nn.Module) -> dict[str, "FourBitLayer"]:
    """Return bitsandbytes' 4-bit layers by name, except those whose weight is hidden from FSDP2 at the moment."""
    kind = getattr(sys.modules.get("bitsandbytes.nn.modules"), "Linear4bit", ())
    return {
        name: module for name, module in model.named_modules() if isinstance(module, kind) and module.weight is not None
    }


def is_quantized(model: nn.Module) -> bool:
    """Whether the model has 4-bit layers, or weights of one byte such as FP8."""
    return bool(four_bit_layers(model)) or any(
        _is_one_byte_weight(marker(p, "_local_tensor", p)) for p in model.parameters()
    )


def quantized_tensors(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the module and name of each tensor that a cast would corrupt: packed bytes, FP8 weights, scales."""
    places: list[tuple[nn.Module, str]] = [(layer, "weight") for layer in four_bit_layers(model).values()]
    for module in model.modules():
        if any(map(_is_one_byte_weight, module.parameters(recurse=False))) and (module, "weight") not in places:
            tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            places += [(module, name) for name, tensor in tensors if _is_one_byte_weight(tensor) or "scale" in name]
    return places


def uncounted_weights(model: nn.Module) -> int:
    """Return how many 4-bit values a parameter count misses once FSDP2 has replaced the `Params4bit` class."""
    weights = [layer.weight for layer in four_bit_layers(model).values()]
    return sum(2 * w.numel() * w.itemsize - w.numel() for w in weights if type(w).__name__ != "Params4bit")


def _is_one_byte_weight(tensor: Tensor) -> bool:
    # A subclass, such as torchao's, brings its own support for sharding.
    is_plain = type(tensor) in (nn.Parameter, Tensor)
    return is_plain and tensor.element_size() == 1 and tensor.dtype != torch.bool and tensor.ndim > 1
