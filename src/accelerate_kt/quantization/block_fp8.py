"""FP8 with one scale for each block of a matrix, as in DeepSeek-V3 and Qwen3."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.quantization.base import CheckpointFormat, QuantizedTensor, Shape, require_scales, require_settings


class BlockFp8(CheckpointFormat):
    """E4M3 values, with floating-point scales of [..., blocks down, blocks across]."""

    name = element = "fp8"
    suffixes = ("", "_scale_inv")  # which multiplies, despite its name
    dtypes = (torch.float8_e4m3fn,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        require_settings(settings, activation_scheme=("dynamic", None))
        if len(block := settings.get("weight_block_size") or []) != 2:
            raise ValueError("it has no `weight_block_size`, and only FP8 in blocks can be read")
        self._block_rows, self._block_columns = block
        self.bytes_per_weight = 1 + 4 / (self._block_rows * self._block_columns)

    def shape(self, packed: Shape) -> Shape:
        return packed

    def view(self, *stored: Tensor) -> QuantizedTensor:
        weight, scales = stored
        *stack, rows, columns = weight.shape
        grid = (*stack, math.ceil(rows / self._block_rows), math.ceil(columns / self._block_columns))
        require_scales(scales, grid, scales.is_floating_point())
        return QuantizedTensor(self, weight.view(torch.uint8), scales, columns, self._block_rows, self._block_columns)

    def unpack(self, values: Tensor) -> Tensor:
        return values.view(torch.float8_e4m3fn).float()
