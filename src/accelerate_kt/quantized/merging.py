"""PEFT's `merge` and `unmerge` for sharded 4-bit layers. PEFT needs a whole weight, and puts a new one in its place."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from accelerate_kt.quantized.find import four_bit_layers

Gathered = Callable[[nn.Module, Any], AbstractContextManager[None]]


def merge_through(model: nn.Module, gathered: Gathered) -> None:
    """Run each merge inside `gathered(adapter, layer)`, which makes it collective."""
    layers = set(four_bit_layers(model).values())
    for adapter in model.modules():
        if (layer := adapter._modules.get("base_layer")) in layers:
            for name in ("merge", "unmerge"):
                if hasattr(adapter, name):
                    context = functools.partial(gathered, adapter, layer)
                    vars(adapter)[name] = functools.partial(_run, context, layer, getattr(adapter, name))


def _run(context: Callable[[], Any], layer: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    state = layer.quant_state
    with context():
        method(*args, **kwargs)
        # In place, because the backend's own copies of the weight point at this object.
        state.__dict__, layer.quant_state = dict(vars(layer.weight.quant_state)), state
        layer.weight.quant_state = state
