"""Tracks whether KT is on in this process and with which plugin, and sets up the ranks that `torchrun` started."""

import contextvars
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, parse_flag_from_env

import _accelerate_kt_hook as hook
from accelerate_kt.config.keys import ENABLED, OFFLOAD_DENSE, WATCHDOG, Key
from accelerate_kt.config.plugin import KTransformersPlugin
from accelerate_kt.patching.patch import activate
from accelerate_kt.utils.log import announce

# The full state dict is as under DDP, so that `from_pretrained` loads a Trainer checkpoint and `save_only_model` works.
FSDP2_DEFAULTS = {
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT",
}
_chosen: KTransformersPlugin | None = None
_keeps_plugin = contextvars.ContextVar("Accelerate's state is being reset, but not by the user", default=False)


def choose_plugin(kt_config: object) -> None:
    """Put in force the `kt_config` of an `Accelerator` about to be made. It holds for later ones that get none."""
    global _chosen
    if kt_config is not None:
        if not isinstance(kt_config, KTransformersPlugin):
            raise TypeError(
                f"`kt_config` must be a KTransformersPlugin, not {type(kt_config).__name__}. "
                "Pass settings as `KTransformersPlugin(enabled=True, kt_config={...})`."
            )
        hook.once_imported("transformers.training_args", _patch_training_arguments)
        _chosen = kt_config
    if _asks_for("FSDP"):  # upstream is about to make a plugin from the variables, by default for FSDP1
        switch_fsdp2_on()


def _patch_training_arguments() -> None:
    activate("transformers.training_args")


def forget_plugin() -> None:
    """Drop the plugin that was chosen in Python, except inside `keeping_plugin`."""
    global _chosen
    if not _keeps_plugin.get():
        _chosen = None


@contextmanager
def keeping_plugin() -> Iterator[None]:
    """Keep the chosen plugin while a library, and not the user, resets Accelerate's state."""
    token = _keeps_plugin.set(True)
    try:
        yield
    finally:
        _keeps_plugin.reset(token)


def plugin_in_force() -> KTransformersPlugin | None:
    """Return the plugin that was chosen in Python, or else the one that the variables describe. None with KT off."""
    if _chosen is not None:
        return _chosen if _chosen.enabled else None
    earlier = AcceleratorState._shared_state.get("kt_config")
    return earlier or (KTransformersPlugin() if ENABLED.from_environment() else None)


def record_plugin(state: AcceleratorState) -> None:
    """Store the plugin in force as `state.kt_config`."""
    state.kt_config = plugin_in_force()


def wants_watchdog() -> bool:
    """Whether `kt_watchdog` is true, as by default."""
    return _switch(WATCHDOG)


def _switch(key: Key) -> bool:
    """Read one boolean setting, and no other: `prepare` checks those on all ranks."""
    if (plugin := plugin_in_force()) is None:
        return key.default
    if isinstance(plugin.kt_config, Mapping) and (given := plugin.kt_config.get(key.name)) is not None:
        return key.read(given, f"`{key.name}` in the plugin's `kt_config`")
    return key.default if (value := key.from_environment()) is None else value


def start_offloading(cpu: bool) -> None:
    """Under `kt_offload_dense`, give a process with a GPU what FSDP2's offload needs, before its `PartialState` exists.

    One that no launcher has made a rank becomes the only rank of a process group, whose store listens on no port.
    """
    if cpu or parse_flag_from_env("ACCELERATE_USE_CPU") or not _switch(OFFLOAD_DENSE):
        return
    if (device := PartialState.default_device.fget(None)).type in ("cpu", "mps"):
        return
    os.environ["FSDP_OFFLOAD_PARAMS"] = "true"  # with which upstream adds gloo to the process group
    if os.environ.get("WORLD_SIZE", "1") != "1":
        return
    os.environ.update(FSDP2_DEFAULTS | os.environ | {"ACCELERATE_USE_FSDP": "true"})
    os.environ.update({"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"} | os.environ)
    if not dist.is_initialized() and not dist.is_torchelastic_launched():
        backend = f"{device.type}:{dist.get_default_backend_for_device(device)},cpu:gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def switch_fsdp2_on() -> bool:
    """Give a rank of a KT job the FSDP2 variables of `accelerate launch --use_kt`, where they are unset.

    Returns whether this is such a rank.
    """
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    is_rank = processes > 1 or (_asks_for("FSDP") and _switch(OFFLOAD_DENSE))
    if not is_rank or plugin_in_force() is None or _asks_for("DEEPSPEED") or _asks_for("MEGATRON_LM"):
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
