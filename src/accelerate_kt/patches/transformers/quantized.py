"""Patches for the models of Transformers and PEFT, applied when a quantized one is sharded."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from accelerate_kt.bnb.find import four_bit_layers
from accelerate_kt.patching.patch import apply, around, patches_in
from accelerate_kt.patching.requirements import Feature

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_MISCOUNTS = {
    "why": "It knows a packed weight by its class, which FSDP2 replaces.",
    "until": "It asks the layer instead.",
}


def apply_patches() -> None:
    for module in ("transformers.modeling_utils", "peft.peft_model"):
        if module in sys.modules:
            _patch(module)


@functools.cache
def _patch(module: str) -> None:
    patches = [patch for patch in patches_in(sys.modules[__name__]) if patch.target.startswith(module)]
    apply(patches, aliases_in=module, feature=Feature.FOUR_BIT)


@around(
    _MODEL,
    "save_pretrained",
    why="For a quantized model it drops the gathered `state_dict`, and writes this rank's shards.",
    until="It writes the state that it is given.",
)
def save_pretrained(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("state_dict")
    quantizer: Any = getattr(self, "hf_quantizer", None)
    if given is None or not hasattr(quantizer, "get_state_dict_and_metadata"):
        return original(self, *args, **kwargs)

    def state_and_metadata(*args: Any, **kwargs: Any) -> Any:
        state, metadata = type(quantizer).get_state_dict_and_metadata(quantizer, *args, **kwargs)
        return dict(given) if state is None else state, metadata

    quantizer.get_state_dict_and_metadata = state_and_metadata
    try:
        return original(self, *args, **kwargs)
    finally:
        del quantizer.get_state_dict_and_metadata


def _uncounted(model: nn.Module) -> int:
    weights = [layer.weight for layer in four_bit_layers(model).values()]
    return sum(2 * w.numel() * w.itemsize - w.numel() for w in weights if type(w).__name__ != "Params4bit")


@around(_MODEL, "num_parameters", **_MISCOUNTS)
def num_parameters(original: Callable[..., int], self: nn.Module, *args: Any, **kwargs: Any) -> int:
    only_trainable = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("only_trainable")
    is_4bit = getattr(self, "is_loaded_in_4bit", False)
    return original(self, *args, **kwargs) + (_uncounted(self) if is_4bit and not only_trainable else 0)


@around("peft.peft_model:PeftModel", "get_nb_trainable_parameters", **_MISCOUNTS)
def trainable_and_all(original: Callable[..., tuple[int, int]], self: nn.Module) -> tuple[int, int]:
    trainable, total = original(self)
    return trainable, total + _uncounted(self)
