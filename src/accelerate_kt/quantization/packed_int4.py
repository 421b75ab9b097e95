"""Symmetric int4 from compressed-tensors, as in Kimi K2: eight values to an int32, and a scale for each group."""

import math

import torch
from torch import Tensor

from accelerate_kt.quantization.base import CheckpointFormat, QuantizedTensor, Shape, require_scales
from accelerate_kt.quantization.int4 import Int4


class PackedInt4(Int4, CheckpointFormat):
    """The `pack-quantized` format, whose bytes are laid out as those of `Int4`."""

    spellings = (("_packed", "_scale", "_shape"),)
    dtypes = (torch.int32,)

    def __init__(self, group_size: int | None) -> None:
        self._group_size = group_size  # None for a whole row
        self.bytes_per_weight = 1 / 2 + 2 / (group_size or math.inf)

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
