"""Symmetric int4 from compressed-tensors, as in Kimi K2: eight values to an int32, and a scale for each group."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.quantization.base import CheckpointFormat, QuantizedTensor, Shape, require_scales, require_settings
from accelerate_kt.quantization.int4 import Int4


class PackedInt4(Int4, CheckpointFormat):
    """The `pack-quantized` format, whose bytes are laid out as those of `Int4`."""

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
        self.bytes_per_weight = 1 / 2 + 2 / (self._group_size or math.inf)

    def shape(self, packed: Shape) -> Shape:
        return *packed[:-1], packed[-1] * 8

    def view(self, *stored: Tensor) -> QuantizedTensor:
        packed, scales, recorded = stored
        *rows, columns = self.shape(packed.shape)
        if recorded.tolist() != [*rows, columns]:
            raise ValueError(f"its shape is {recorded.tolist()}, but {[*rows, columns]} values are packed")
        group_size = self._group_size or columns
        require_scales(scales, (*rows, math.ceil(columns / group_size)), scales.is_floating_point())
        return QuantizedTensor(self, packed.contiguous().view(torch.uint8), scales, columns, 1, group_size)
