"""Lets Transformers load models such as Kimi K2 with its own code, once KT is on."""

import functools
from typing import Any

import _accelerate_kt_hook as hook
from accelerate_kt.loading.from_pretrained import settings_in_force
from accelerate_kt.loading.hub import with_known_type
from accelerate_kt.patching.patch import Original, apply_module, rebuild
from accelerate_kt.patching.requirements import Feature


@functools.cache
def apply_patches() -> None:
    apply_module(__name__, aliases_in=hook.CONFIGURATION, feature=Feature.LOADING)


def _with_known_types(bound: Any) -> "classmethod[Any, ..., Any]":
    original: Original = bound.__func__

    @functools.wraps(original)
    def get_config_dict(*args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        config, rest = original(*args, **kwargs)
        return config if settings_in_force() is None else with_known_type(config), rest

    return classmethod(get_config_dict)


get_config_dict = rebuild(
    f"{hook.CONFIGURATION}:PreTrainedConfig",
    "get_config_dict",
    _with_known_types,
    why="The Auto classes refuse Kimi K2's `model_type`, and DeepSeek-V3's class would leave its experts random.",
    until="Never.",
)
