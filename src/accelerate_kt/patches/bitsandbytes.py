"""bitsandbytes' faster weight layout for inference on CPUs with AVX-512 BF16.

The first forward pass in evaluation mode rewrites a layer in place, and rounds its scales. No gradient passes through
the layer from then on, and FSDP2 and ZeRO-3 would gather the old layout beside the new scales.

Patches that must be in place before Accelerate sees a 4-bit model. Importing bitsandbytes would take seconds.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from accelerate_kt.patching.patch import apply, around

_MODULE = "bitsandbytes.nn.modules"
_REPACK, _UNDO = "_convert_weight_packed_for_cpu", "_convert_weight_packed_for_cpu_inverse"
_UNTIL = "bitsandbytes undoes its repacking exactly."


@functools.cache
def make_reversible() -> None:
    # This runs in any process that makes a 4-bit layer. Only training needs it, and `prepare` refuses that without it.
    with suppress(ImportError):
        apply([repack, undo], aliases_in=_MODULE)


@around(_MODULE, _REPACK, why="It discards the exact scales.", until=_UNTIL, since="0.49")
def repack(original: Callable[..., Any], weight: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    before = dict(vars(state))
    weight, state = original(weight, state, *args, **kwargs)
    state.before_repacking = before
    return weight, state


@around(_MODULE, _UNDO, why="It leaves the scales rounded, and transposed.", until=_UNTIL, since="0.49")
def undo(original: Callable[..., Any], weight: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    weight, state = original(weight, state, *args, **kwargs)
    if hasattr(state, "before_repacking"):
        state.__dict__ = state.before_repacking
        state.to(weight.device)
    return weight, state


def keep_trainable_layout(name: str, layer: Any) -> None:
    layer.support_avx512bf16_for_cpu = False
    state = getattr(layer.weight, "quant_state", None)
    if not getattr(state, "packing_format_for_cpu", False):
        return
    if not hasattr(state, "before_repacking"):
        raise ValueError(
            f"bitsandbytes has repacked `{name}` for inference, so it can no longer be trained through. Load the "
            "model again, and import accelerate before the first forward pass."
        )
    layer.weight.data, _ = getattr(sys.modules[_MODULE], _UNDO)(layer.weight.data, state)


_TUNERS = "peft.tuners.tuners_utils"


@functools.cache
def watch_for_4bit_layers() -> None:
    if _MODULE in sys.modules:
        make_reversible()
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter)


def _on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if type(parameter).__module__ == _MODULE:
        make_reversible()
        if _TUNERS in sys.modules:
            _patch_adapter_injection()


@functools.cache
def _patch_adapter_injection() -> None:
    apply([inject_adapter], aliases_in=_TUNERS)


@around(
    f"{_TUNERS}:BaseTuner",
    "inject_adapter",
    why="On a 4-bit model that Transformers has sharded, it fails with an error that names no cause.",
    until="Transformers refuses to shard such a model, or keeps its scales.",
)
def inject_adapter(original: Callable[..., Any], self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    from accelerate_kt.fsdp2.presharded import require_unquantized

    require_unquantized(model)
    return original(self, model, *args, **kwargs)
