"""Patches that make Transformers' `from_pretrained` leave experts on disk. They apply once KT is on."""

import dataclasses
import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from accelerate.state import PartialState
from packaging.version import Version

import _accelerate_kt_hook as hook
from accelerate_kt.config.keys import OFFLOAD_DENSE
from accelerate_kt.loading.from_pretrained import settings_in_force
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.patch import Original, activate, apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.quantization.registry import formats_of, needs_decompressing, quantization_of
from accelerate_kt.utils import record

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.modeling_utils import LoadStateDictConfig

    from accelerate_kt.loading.experts import Loaded

_MODULE = hook.LOADING


@functools.cache
def apply_patches() -> None:
    """Patch loading, unless Transformers is too old, or is transformers-kt, which loads experts in its own way."""
    is_supported = Version(sys.modules["transformers"].__version__).release >= (5, 17) and os.name == "posix"
    if is_supported and not importlib.util.find_spec("transformers.integrations.kt"):
        require(Feature.LOADING)
        apply_module(__name__, aliases_in=_MODULE, feature=Feature.LOADING)


def patch_loading_once_imported() -> None:
    """Patch loading now where Transformers is imported, and otherwise have the startup hook do it then."""
    hook.uses_kt = True
    for module, patches in hook.FOR_LOADING.items():
        if module in sys.modules:
            activate(patches)


@around(
    _MODULE,
    "get_hf_quantizer",
    why="Transformers would dequantize a MoE's experts whole, or put them in modules that need a GPU.",
    until="Never.",
)
def get_hf_quantizer(
    original: Original, config: "PreTrainedConfig", asked: object, *args: Any, **kwargs: Any
) -> object:
    """If we can read the experts' quantization, hide it from Transformers and record it for `load_pretrained_model`."""
    if settings_in_force() is None:
        return original(config, asked, *args, **kwargs)
    text_config, stored = config.get_text_config(decoder=True), quantization_of(config)
    has_experts = any("expert" in name and value for name, value in text_config.to_dict().items() if name[0] != "_")
    method = asked.get("quant_method") if isinstance(asked, Mapping) else getattr(asked, "quant_method", None)
    is_same_method = asked is None or method == stored.get("quant_method") or getattr(asked, "dequantize", False)
    if stored and has_experts and is_same_method and _is_readable(stored):
        for part in (config, text_config):
            vars(part).pop("quantization_config", None)
        record.update_record(config, quantization=dict(stored))
        asked = None
    return original(config, asked, *args, **kwargs)


def _is_readable(quantization: Mapping[str, Any]) -> bool:
    try:
        formats_of(quantization)
    except ValueError:
        return needs_decompressing(quantization)
    return True


@around(
    _MODULE,
    "_get_device_map",
    why='With `device_map="auto"`, which TRL asks for, or a map over several places, it would offload whole layers.',
    until="Never.",
)
def get_device_map(
    original: Original, model: "PreTrainedModel", device_map: str | dict[str, object], *args: Any, **kwargs: Any
) -> object:
    """Load a model with host experts onto one device, or leave its placement to `prepare`, which will shard it."""
    is_spread = isinstance(device_map, str) or len(set(device_map.values())) > 1 or "disk" in device_map.values()
    settings = settings_in_force()
    if settings is not None and (is_spread or settings.get(OFFLOAD_DENSE)):
        from accelerate_kt.loading.experts import expert_matrices

        if expert_matrices(model, settings):
            is_alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
            device = PartialState._shared_state.get("device") or PartialState.default_device.fget(None)
            return {"": device} if is_alone and device.type != "cpu" and not settings.get(OFFLOAD_DENSE) else None
    return original(model, device_map, *args, **kwargs)


@around(
    f"{_MODULE}:PreTrainedModel",
    "_load_pretrained_model",
    why="Every rank would read every expert, and convert it to the model's type.",
    until="Never.",
)
def load_pretrained_model(
    original: Original,
    model: "PreTrainedModel",
    state_dict: dict[str, Any] | None,
    checkpoint_files: list[str] | None,
    load_config: "LoadStateDictConfig",
    *args: Any,
    **kwargs: Any,
) -> "Loaded":
    """Load everything but the experts, which become lazy parameters."""
    # The record is removed, since it would be saved in config.json.
    quantization = vars(model.config).pop(record.ATTRIBUTE, {}).get("quantization")
    settings, files = settings_in_force(), checkpoint_files or []
    has_files = state_dict is None and files and all(str(file).endswith(".safetensors") for file in files)
    if quantization and not has_files:
        raise ValueError("With KT on, a quantized checkpoint must be loaded from its safetensors files, by name.")
    is_adapter = args or kwargs.get("expected_keys") is not None
    if settings is None or not has_files or is_adapter:
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    from accelerate_kt.loading.experts import expert_matrices, load_without_experts, open_checkpoint
    from accelerate_kt.moe.tables import host_tables

    places = {str(place) for place in (load_config.device_map or {}).values()}
    is_spread = len(places) > 1 or not places.isdisjoint({"disk", "meta"}) or load_config.device_mesh is not None
    slots = {} if is_spread else expert_matrices(model, settings)
    if not (slots or quantization):
        return original(model, state_dict, files, load_config, **kwargs)
    if load_config.device_map and (tables := host_tables(model)):
        load_config = dataclasses.replace(load_config, device_map=dict.fromkeys(tables, "cpu") | load_config.device_map)
    name = str(load_config.pretrained_model_name_or_path)
    index = (load_config.sharded_metadata or {}).get("weight_map", {})
    if not quantization and load_config.hf_quantizer is None:  # Transformers skips a method that it does not know
        quantization = quantization_of(model.config)
    checkpoint = open_checkpoint(name, model.config.model_type, files, index, quantization)

    def load(rest: dict[str, Any], expected: list[str]) -> "Loaded":  # it reserves GPU memory for what it expects
        return original(model, rest, files, load_config, **kwargs | {"expected_keys": expected})

    return load_without_experts(model, checkpoint, slots, load_config, settings, load)
