"""Patches that must be in place before Accelerate sees a 4-bit model. Importing bitsandbytes would take seconds."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from accelerate_kt.patching.patch import apply, around
from accelerate_kt.quantized.repacking import make_reversible

_MODULE = "bitsandbytes.nn.modules"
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
    from accelerate_kt.fsdp2.presharded import require_unquantised

    require_unquantised(model)
    return original(self, model, *args, **kwargs)
