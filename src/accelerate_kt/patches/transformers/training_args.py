"""Keeps a KT plugin that was given in Python in force when `TrainingArguments` resets Accelerate's state."""

import functools

from accelerate_kt.config.choice import keeping_plugin
from accelerate_kt.patching.patch import apply_module, rebuild


@functools.cache
def apply_patches() -> None:
    """Patch `TrainingArguments`, once it has been imported and a plugin has been given."""
    apply_module(__name__, aliases_in="transformers.training_args", feature="`Accelerator(kt_config=...)`")


def _keeping_plugin(original: "functools.cached_property[object]") -> "functools.cached_property[object]":
    patched = functools.cached_property(keeping_plugin()(original.func))
    patched.attrname = original.attrname
    return patched


setup_devices = rebuild(
    "transformers.training_args:TrainingArguments",
    "_setup_devices",
    _keeping_plugin,
    why="It resets Accelerate's state, which would switch off KT that was switched on in Python.",
    until="Never.",
)
