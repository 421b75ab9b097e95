"""FP8 with one scale for each block of a matrix, as in DeepSeek-V3 and Qwen3."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.formats.format import Format, Shape, require_scales, require_settings


class BlockFp8(Format):
    suffixes = ("", "_scale_inv")  # which multiplies, despite its name
    dtypes = (torch.float8_e4m3fn,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        require_settings(settings, activation_scheme=("dynamic", None))
        if len(block := settings.get("weight_block_size") or []) != 2:
            raise ValueError("it has no `weight_block_size`, and only FP8 in blocks can be read")
        self._height, self._width = block

    def shape(self, packed: Shape) -> Shape:
        return packed

    def decode(self, *stored: Tensor) -> Tensor:
        weight, scales = stored
        *stack, rows, columns = weight.shape
        grid = (*stack, math.ceil(rows / self._height), math.ceil(columns / self._width))
        require_scales(scales, grid, scales.is_floating_point())
        decoded = torch.empty(weight.shape, dtype=torch.bfloat16)
        for index, top in enumerate(range(0, rows, self._height)):  # in bands, so that no whole copy is in fp32
            band = slice(top, top + self._height)
            factors = scales[..., index, None, :].float().repeat_interleave(self._width, -1)[..., :columns]
            decoded[..., band, :] = weight[..., band, :].float() * factors
        return decoded
