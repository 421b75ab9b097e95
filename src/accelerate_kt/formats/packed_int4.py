"""Symmetric int4 from compressed-tensors, as in Kimi K2: eight values to an int32, and a scale for each group."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.formats.format import Format, Shape, require_scales, require_settings

_ZERO = 8  # values are shifted, and not in two's complement


class PackedInt4(Format):
    suffixes = ("_packed", "_scale", "_shape")
    dtypes = (torch.int32,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        unset = dict.fromkeys(("kv_cache_scheme", "sparsity_config", "transform_config"), (None,))
        require_settings(settings, format=("pack-quantized",), **unset)
        schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
        for scheme in schemes:
            require_settings(scheme, num_bits=(4,), type=("int",), symmetric=(True,), strategy=("group", "channel"))
            require_settings(scheme, actorder=(None, "weight", "static"))  # these leave the columns in order
        if len(sizes := {s["group_size"] if s["strategy"] == "group" else None for s in schemes}) != 1:
            raise ValueError("its `config_groups` do not have one `group_size`")
        (self._group_size,) = sizes

    def shape(self, packed: Shape) -> Shape:
        return *packed[:-1], packed[-1] * 8

    def decode(self, *stored: Tensor) -> Tensor:
        packed, scales, recorded = stored
        *rows, columns = self.shape(packed.shape)
        if recorded.tolist() != [*rows, columns]:
            raise ValueError(f"its shape is {recorded.tolist()}, but {[*rows, columns]} values are packed")
        group_size = self._group_size or columns
        require_scales(scales, (*rows, math.ceil(columns / group_size)), scales.is_floating_point())
        octets = packed.contiguous().view(torch.uint8)
        values = torch.stack([octets & 15, octets >> 4], -1).flatten(-2).float().sub_(_ZERO)
        return values.mul_(scales.repeat_interleave(group_size, -1)[..., :columns]).bfloat16()
