"""Parameter counts of Transformers and PEFT. They know a packed weight by its class, which FSDP2 replaces."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from accelerate_kt.patching.patch import apply, around
from accelerate_kt.quantized.find import four_bit_layers

WHY, UNTIL = "A sharded 4-bit weight is counted by its storage.", "They ask the layer, not the weight."


def patch_parameter_counts() -> None:
    if module := sys.modules.get("transformers.modeling_utils"):
        _patch(module.PreTrainedModel, "num_parameters", _num_parameters)
    if module := sys.modules.get("peft.peft_model"):
        _patch(module.PeftModel, "get_nb_trainable_parameters", _trainable_and_all)


@functools.cache
def _patch(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    apply([around(owner, name, why=WHY, until=UNTIL)(wrapper)], aliases_in=owner.__module__)


def _uncounted(model: nn.Module) -> int:
    weights = [layer.weight for layer in four_bit_layers(model).values()]
    return sum(2 * w.numel() * w.itemsize - w.numel() for w in weights if type(w).__name__ != "Params4bit")


def _num_parameters(original: Callable[..., int], self: nn.Module, *args: Any, **kwargs: Any) -> int:
    only_trainable = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("only_trainable")
    is_4bit = getattr(self, "is_loaded_in_4bit", False)
    return original(self, *args, **kwargs) + (_uncounted(self) if is_4bit and not only_trainable else 0)


def _trainable_and_all(original: Callable[..., tuple[int, int]], self: nn.Module) -> tuple[int, int]:
    trainable, total = original(self)
    return trainable, total + _uncounted(self)
