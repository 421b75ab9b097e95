"""Lets PEFT build LoRA with dropout on grouped experts, which the engine can run because it keeps the factors apart."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from packaging.version import Version
from torch import nn

from accelerate_kt.config.choice import plugin_in_force
from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.utils.log import announce

if TYPE_CHECKING:
    from peft import LoraConfig

_WRAPPER = "peft.tuners.lora.layer:ParamWrapper"
_WHY = "PEFT refuses dropout, since it adds the adapter to the weight."


@functools.cache
def apply_patches() -> None:
    """Patch PEFT, unless it is older than the engine supports, as peft-kt is."""
    if Version(sys.modules["peft"].__version__).release >= (0, 21):
        apply_module(__name__, aliases_in="peft", feature="LoRA dropout on experts")


@around(_WRAPPER, "__init__", why=_WHY, until="Never.")
def init(original: Original, *args: Any, **kwargs: Any) -> None:
    _build(original, args, kwargs)


@around(_WRAPPER, "update_layer", why=_WHY, until="Never.")
def update_layer(original: Original, *args: Any, **kwargs: Any) -> None:
    _build(original, args, kwargs)


def _build(original: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Let PEFT add an adapter without dropout, and then give it the module that a linear layer's adapter has."""
    call = inspect.signature(original).bind(*args, **kwargs)
    wrapper, config = call.arguments["self"], call.arguments["config"]
    if not config.lora_dropout or plugin_in_force() is None:
        return original(*args, **kwargs)
    call.arguments["config"] = _without_dropout(config)
    original(*call.args, **call.kwargs)
    if wrapper.get_param().ndim == 3:
        wrapper.lora_dropout[call.arguments["adapter_name"]] = nn.Dropout(config.lora_dropout)
    else:
        _say_that_some_have_none()
    return None


@functools.cache
def _say_that_some_have_none() -> None:
    announce("LoRA on a single matrix in `target_parameters`, such as a router's, trains without dropout.")


def _without_dropout(config: "LoraConfig") -> "LoraConfig":
    config = copy.copy(config)
    config.lora_dropout = 0.0
    return config


@around(_WRAPPER, "_activate_lora", why="Outside the engine, that dropout would be skipped.", until="Never.")
def activate_lora(original: Original, self: Any, active_adapters: list[str]) -> object:
    active = [module for name, module in self.lora_dropout.items() if name in active_adapters]
    if any(isinstance(module, nn.Dropout) and module.training and module.p for module in active):
        raise RuntimeError(
            f"LoRA on `{self.parameter_name}` has dropout, which only the expert engine can apply. Pass the model to "
            "`prepare` before you train it, or set `lora_dropout` to 0."
        )
    return original(self, active_adapters)


@around(
    "peft.tuners.lora.config:LoraConfig",
    "save_pretrained",
    why="Stock PEFT would refuse to load an adapter whose configuration has dropout and `target_parameters`.",
    until="Never.",
)
def save_config(original: Original, self: "LoraConfig", *args: Any, **kwargs: Any) -> None:
    original(_without_dropout(self) if self.target_parameters else self, *args, **kwargs)
