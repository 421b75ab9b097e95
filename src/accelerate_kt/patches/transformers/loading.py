"""Patches for Transformers' `from_pretrained`, applied once KT is on and it has been imported."""

import contextvars
import dataclasses
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from packaging.version import Version

import _accelerate_kt_hook as hook
from accelerate_kt.config import keys
from accelerate_kt.config.choice import plugin_in_force
from accelerate_kt.config.plugin import KTransformersPlugin, settings_of
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.patch import apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.quantization.registry import format_of, quantization_of

Original = Callable[..., Any]
_MODULE = hook.LOADING
_QUANTIZATION = "_kt_quantization"  # on the configuration, between two steps of loading
asked_for = contextvars.ContextVar("lean loading, whether or not KT is on", default=False)


@functools.cache
def apply_patches() -> None:
    version = Version(sys.modules["transformers"].__version__)
    # transformers-kt loads experts in its own way.
    if (
        version.release >= (5, 17)
        and os.name == "posix"
        and not importlib.util.find_spec("transformers.integrations.kt")
    ):
        require(Feature.LOADING)
        apply_module(__name__, aliases_in=_MODULE, feature=Feature.LOADING)


def patch_loading_once_imported() -> None:
    hook.uses_kt = True
    if hook.LOADING in sys.modules:
        apply_patches()


def settings_in_force() -> keys.Settings | None:
    """None with KT off."""
    state = AcceleratorState._shared_state
    plugin = state["kt_config"] if "kt_config" in state else plugin_in_force()
    return settings_of(plugin or KTransformersPlugin()) if plugin or asked_for.get() else None


@around(
    _MODULE,
    "get_hf_quantizer",
    why="Transformers would widen a MoE's quantized experts whole, or put them in modules that need a GPU.",
    until="Never.",
)
def get_hf_quantizer(original: Original, config: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
    if settings_in_force() is None:
        return original(config, asked, *args, **kwargs)
    parts = [config, config.get_text_config(decoder=True)]
    stored = quantization_of(config)
    has_experts = any("expert" in name and value for name, value in parts[1].to_dict().items() if name[0] != "_")
    method = asked.get("quant_method") if isinstance(asked, Mapping) else getattr(asked, "quant_method", None)
    is_same_method = asked is None or method == stored.get("quant_method")
    if stored and has_experts and is_same_method and _is_readable(stored):
        for part in parts:
            vars(part).pop("quantization_config", None)
        vars(config)[_QUANTIZATION], asked = dict(stored), None
    return original(config, asked, *args, **kwargs)


def _is_readable(settings: Mapping[str, Any]) -> bool:
    try:
        format_of(settings)
    except ValueError:
        return False
    return True


@around(
    _MODULE,
    "_get_device_map",
    why='With `device_map="auto"`, which TRL asks for, or a map over several places, it would offload whole layers.',
    until="Never.",
)
def get_device_map(original: Original, model: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
    is_spread = isinstance(device_map, str) or len(set(device_map.values())) > 1 or "disk" in device_map.values()
    if is_spread and (settings := settings_in_force()) is not None:
        from accelerate_kt.loading.experts import expert_matrices

        if expert_matrices(model, settings):
            is_alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
            device = PartialState._shared_state.get("device") or PartialState.default_device.fget(None)
            return {"": device} if is_alone and device.type != "cpu" else None
    return original(model, device_map, *args, **kwargs)


@around(
    f"{_MODULE}:PreTrainedModel",
    "_load_pretrained_model",
    why="Every rank would read every expert, and convert it to the model's type.",
    until="Never.",
)
def load_pretrained_model(
    original: Original, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    quantization, settings = vars(model.config).pop(_QUANTIZATION, None), settings_in_force()
    has_files = state_dict is None and all(str(file).endswith(".safetensors") for file in checkpoint_files or [""])
    if quantization and not has_files:
        raise ValueError("With KT on, a quantized checkpoint must be loaded from its safetensors files, by name.")
    if settings is None or not has_files or args or kwargs.get("expected_keys") is not None:  # then it is an adapter
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    from accelerate_kt.loading.experts import expert_matrices, load_without_experts, open_checkpoint
    from accelerate_kt.moe.tables import host_tables

    places = {str(place) for place in (load_config.device_map or {}).values()}
    is_spread = len(places) > 1 or not places.isdisjoint({"disk", "meta"}) or load_config.device_mesh is not None
    slots = {} if is_spread else expert_matrices(model, settings)
    if not (slots or quantization):
        return original(model, state_dict, checkpoint_files, load_config, **kwargs)
    if load_config.device_map and (tables := host_tables(model)):
        load_config = dataclasses.replace(load_config, device_map=dict.fromkeys(tables, "cpu") | load_config.device_map)
    kind, index = quantization and format_of(quantization), (load_config.sharded_metadata or {}).get("weight_map", {})
    checkpoint = open_checkpoint(str(load_config.pretrained_model_name_or_path), checkpoint_files, index, kind)

    def load(rest: dict[str, Any], expected: list[str]) -> Any:  # for which it reserves memory on the GPU
        return original(model, rest, checkpoint_files, load_config, **kwargs | {"expected_keys": expected})

    return load_without_experts(model, checkpoint, kind, slots, load_config, settings, load)
