"""Keeping a 4-bit weight's scales with its bytes, under bitsandbytes' own keys, in the state of a sharded model."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from accelerate.utils import fsdp2_canonicalize_names
from torch import nn

from accelerate_kt.bnb.find import four_bit_layers
from accelerate_kt.bnb.layers import scales_of, state_from
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.patching.checks import marker

if TYPE_CHECKING:
    from accelerate_kt.bnb.find import FourBitLayer

_SCALE = re.compile(r"(.*weight)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__\w+)")
# One entry is JSON, whose length follows the digits of a mean. A sharded checkpoint loads only into the same shapes.
_JSON_BYTES = 256


def keep_scales_in_state_dict(model: nn.Module, layers: Iterable[nn.Module]) -> None:
    """Register hooks that save and load the layers' scales, which are neither parameters nor buffers."""
    for layer in layers:
        layer.register_state_dict_post_hook(_add_scales)
        layer.register_load_state_dict_pre_hook(_load_scales)
    if marker(model, "_orig_mod") is not None:
        model.register_load_state_dict_pre_hook(_add_compile_prefix)


def _add_scales(layer: "FourBitLayer", state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, value in layer.quant_state.as_dict(packed=True).items():
        if name.startswith("quant_state.") and layer.quant_state.nested:
            value = F.pad(value, (0, _JSON_BYTES - len(value)), value=ord(" "))
        state[f"{prefix}weight.{name}"] = value
        # torch's state-dict functions follow every key from attribute to attribute.
        attribute, _, rest = name.partition(".")
        if not hasattr(layer.weight, attribute):
            setattr(layer.weight, attribute, layer.quant_state if rest else None)


def _load_scales(layer: "FourBitLayer", state: dict[str, Any], prefix: str, *_: object) -> None:
    key = f"{prefix}weight"
    scales = {name.removeprefix(f"{key}."): state.pop(name) for name in list(state) if name.startswith(f"{key}.")}
    # When torch broadcasts a state dict, it leaves out whatever is neither a parameter nor a buffer.
    if key in state and (scales := Ranks().broadcast({name: value.cpu() for name, value in scales.items()})):
        layer.quant_state.__dict__ = vars(state_from(scales, layer.quant_state.absmax.device))


def _add_compile_prefix(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Prefix the scales' keys for a compiled model, as torch does only for parameters and buffers."""
    for name in [name for name in state if _SCALE.fullmatch(name) and not name.startswith(f"{prefix}_orig_mod.")]:
        state[f"{prefix}_orig_mod.{name.removeprefix(prefix)}"] = state.pop(name)


def is_scale_header(name: str) -> bool:
    """Whether a key names the JSON entry among a weight's scales, whose length varies."""
    return (scale := _SCALE.fullmatch(name)) is not None and scale[2].startswith("quant_state.")


def without_stray_scales(state: dict[str, Any]) -> dict[str, Any]:
    """Drop the scales of weights that were left out, as they are from an adapter's checkpoint."""
    for name in list(state):
        if (scale := _SCALE.fullmatch(name)) and scale[1] not in state:
            del state[name]
    return state


def with_scales(state: Any, model: nn.Module) -> Any:
    """Add the scales, unpadded, to a gathered state dict. A rank that gathered nothing may pass None."""
    layers = {f"{path}.weight".lstrip("."): layer for path, layer in four_bit_layers(model).items()}
    for key, layer in fsdp2_canonicalize_names(layers).items():
        if state and isinstance(state.get(key), torch.Tensor) and layer.quant_state is not None:
            state.update({f"{key}.{name}": value for name, value in scales_of(layer.quant_state).items()})
    return state
