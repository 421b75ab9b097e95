"""Whether KT is on in this process, with which plugin, and what that means for ranks that `torchrun` started."""

import contextvars
import functools
import os
from typing import Any

from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, parse_flag_from_env

import _accelerate_kt_hook as hook
from accelerate_kt.config.keys import ENABLED
from accelerate_kt.config.plugin import KTransformersPlugin
from accelerate_kt.patching.patch import apply_module, rebuild
from accelerate_kt.utils.log import announce

# The full state dict is as under DDP, so that `from_pretrained` loads a Trainer checkpoint and `save_only_model` works.
FSDP2_DEFAULTS = {
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT",
}
_ARGUMENTS = "transformers.training_args"
_chosen: KTransformersPlugin | None = None
_keeps_choice = contextvars.ContextVar("Accelerate's state is being reset, but not by the user", default=False)


def choose_plugin(kt_config: Any) -> None:
    """Take the `kt_config` of an `Accelerator` that is about to be made. It holds for later ones that get none."""
    global _chosen
    if kt_config is not None:
        if not isinstance(kt_config, KTransformersPlugin):
            raise TypeError(
                f"`kt_config` must be a KTransformersPlugin, not {type(kt_config).__name__}. "
                "Pass settings as `KTransformersPlugin(enabled=True, kt_config={...})`."
            )
        hook.once_imported(_ARGUMENTS, _patch_training_arguments)
        _chosen = kt_config
    if _asks_for("FSDP"):  # upstream is about to make a plugin from the variables, by default for FSDP1
        switch_fsdp2_on()


def forget_plugin() -> None:
    global _chosen
    if not _keeps_choice.get():
        _chosen = None


def plugin_in_force() -> KTransformersPlugin | None:
    """The plugin that was chosen in Python, or else the one that the variables describe. None with KT off."""
    if _chosen is not None:
        return _chosen if _chosen.enabled else None
    earlier = AcceleratorState._shared_state.get("kt_config")
    return earlier or (KTransformersPlugin() if ENABLED.from_environment() else None)


def record_plugin(state: AcceleratorState) -> None:
    state.kt_config = plugin_in_force()


def switch_fsdp2_on() -> bool:
    """Give a rank of a KT job the FSDP2 variables of `accelerate launch --use_kt`, where they are unset.

    Returns whether this is such a rank.
    """
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if processes < 2 or plugin_in_force() is None or _asks_for("DEEPSPEED") or _asks_for("MEGATRON_LM"):
        return False
    if not _asks_for("FSDP"):
        announce(f"KT with {processes} processes needs FSDP2, so it is switched on.")
    if not (_asks_for("FSDP") and "FSDP_VERSION" in os.environ):
        os.environ.update(FSDP2_DEFAULTS | os.environ | {"ACCELERATE_USE_FSDP": "true"})
    return True


def without_ddp(backend: str | None, distributed_type: DistributedType) -> tuple[str | None, DistributedType]:
    """Make the only rank of a KT job a plain process. Upstream runs DDP whenever `torchrun` started it."""
    is_alone = os.environ.get("WORLD_SIZE") == "1" and distributed_type.value.startswith("MULTI_")
    if is_alone and plugin_in_force() and not any(map(_asks_for, ("FSDP", "DEEPSPEED", "MEGATRON_LM"))):
        return None, DistributedType.NO
    return backend, distributed_type


def _asks_for(backend: str) -> bool:
    return parse_flag_from_env(f"ACCELERATE_USE_{backend}")


@functools.cache
def _patch_training_arguments() -> None:
    apply_module(__name__, aliases_in=_ARGUMENTS, feature="`Accelerator(kt_config=...)`")


def _keeping_choice(original: "functools.cached_property[Any]") -> "functools.cached_property[Any]":
    @functools.wraps(original.func)
    def setup(arguments: Any) -> Any:
        token = _keeps_choice.set(True)
        try:
            return original.func(arguments)
        finally:
            _keeps_choice.reset(token)

    patched = functools.cached_property(setup)
    patched.attrname = original.attrname
    return patched


setup_devices = rebuild(
    f"{_ARGUMENTS}:TrainingArguments",
    "_setup_devices",
    _keeping_choice,
    why="It resets Accelerate's state, which would switch off KT that was switched on in Python.",
    until="Never.",
)
