"""FP8 with one scale for each block of a matrix, as in DeepSeek-V3 and Qwen3."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.quantization.base import CheckpointFormat, QuantizedTensor, Shape, require_scales, require_settings


class BlockFp8(CheckpointFormat):
    name = element = "fp8"
    suffixes = ("", "_scale_inv")  # which multiplies, despite its name
    dtypes = (torch.float8_e4m3fn,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        require_settings(settings, activation_scheme=("dynamic", None))
        if len(block := settings.get("weight_block_size") or []) != 2:
            raise ValueError("it has no `weight_block_size`, and only FP8 in blocks can be read")
        self._height, self._width = block
        self.bytes_per_weight = 1 + 4 / (self._height * self._width)

    def shape(self, packed: Shape) -> Shape:
        return packed

    def matrices(self, *stored: Tensor) -> QuantizedTensor:
        weight, scales = stored
        *stack, rows, columns = weight.shape
        grid = (*stack, math.ceil(rows / self._height), math.ceil(columns / self._width))
        require_scales(scales, grid, scales.is_floating_point())
        return QuantizedTensor(self, weight.view(torch.uint8), scales, columns, self._height, self._width)

    def numbers(self, values: Tensor) -> Tensor:
        return values.view(torch.float8_e4m3fn).float()
