"""Patches for PEFT, applied when a 4-bit layer is made, or a quantized model is sharded."""

import functools
import sys
from typing import TYPE_CHECKING, Any

from torch import nn

from accelerate_kt.bnb.find import uncounted_weights
from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.patching.requirements import Feature

if TYPE_CHECKING:
    from peft import PeftModel


def apply_patches() -> None:
    """Patch PEFT if it is imported."""
    if "peft.peft_model" in sys.modules:
        _patch()


@functools.cache
def _patch() -> None:
    apply_module(__name__, aliases_in="peft.peft_model", feature=Feature.FOUR_BIT)


@around(
    "peft.tuners.tuners_utils:BaseTuner",
    "inject_adapter",
    why="On a 4-bit model that Transformers has sharded, it fails with an error that names no cause.",
    until="Transformers refuses to shard such a model, or keeps its scales.",
)
def inject_adapter(original: Original, self: nn.Module, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    from accelerate_kt.fsdp2.presharded import require_unquantized  # which imports FSDP

    require_unquantized(model)
    return original(self, model, *args, **kwargs)


@around(
    "peft.peft_model:PeftModel",
    "get_nb_trainable_parameters",
    why="It knows a packed weight by its class, which FSDP2 replaces.",
    until="It asks the layer instead.",
)
def count_parameters(original: Original, self: "PeftModel") -> tuple[int, int]:
    trainable, total = original(self)
    return trainable, total + uncounted_weights(self)
