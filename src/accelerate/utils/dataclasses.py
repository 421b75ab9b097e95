"""Adds the KT plugin to upstream's namespace, and `fsdp_plan` to its FSDP plugin."""

import importlib.util
import inspect
import os
from collections.abc import Mapping
from typing import Any

from accelerate import utils
from accelerate.utils import FullyShardedDataParallelPlugin, dataclasses

from accelerate_kt.config.plugin import KTransformersPlugin
from accelerate_kt.fsdp2.settings import complete_plugin
from accelerate_kt.patching.patch import Original, add, around

plugin = add(dataclasses, "KTransformersPlugin", KTransformersPlugin, why="kt-kernel imports it here.", until="Never.")
exported = add(utils, "KTransformersPlugin", KTransformersPlugin, why="Users import it here.", until="Never.")
kernel_available = add(
    utils,
    "KT_KERNEL_AVAILABLE",
    importlib.util.find_spec("kt_kernel") is not None,
    why="Downstream packages read it.",
    until="Never.",
)

_SUBCLASSES = {"why": "A dataclass that extends the plugin has an `__init__` of its own.", "until": "Never."}
no_plan = add(FullyShardedDataParallelPlugin, "fsdp_plan", None, **_SUBCLASSES)


@around(
    FullyShardedDataParallelPlugin,
    "__init__",
    why="Takes `fsdp_plan`, and checks `ignored_modules` before a model is loaded.",
    until="Upstream follows FSDP plans, and takes lists of patterns.",
)
def fsdp_plugin_init(
    original: Original,
    self: FullyShardedDataParallelPlugin,
    *args: Any,
    fsdp_plan: Mapping[str, str] | None = None,
    **kwargs: Any,
) -> None:
    policy = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("auto_wrap_policy")
    original(self, *args, **kwargs)
    complete_plugin(self, fsdp_plan, was_given_policy=policy is not None or "FSDP_AUTO_WRAP_POLICY" in os.environ)
