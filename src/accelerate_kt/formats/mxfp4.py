"""MXFP4 as gpt-oss stores its stacked experts: 32 four-bit floats share a power of two."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.formats.format import Format, Shape, require_scales

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the low three bits; the fourth is the sign
_EXPONENT_BIAS = 127


class Mxfp4(Format):
    suffixes = ("_blocks", "_scales")
    dtypes = (torch.uint8,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
        self._pairs = torch.cartesian_prod(values, values).flip(1)  # by byte, with the low half first

    def shape(self, packed: Shape) -> Shape:
        experts, outputs, blocks, block_bytes = packed
        return experts, blocks * block_bytes * 2, outputs

    def decode(self, *stored: Tensor) -> Tensor:
        blocks, scales = stored
        require_scales(scales, blocks.shape[:-1], scales.dtype == torch.uint8)
        decoded = torch.empty(tuple(self.shape(blocks.shape)), dtype=torch.bfloat16)
        for expert, matrix in enumerate(decoded):
            factors = torch.exp2(scales[expert, ..., None].float() - _EXPONENT_BIAS)
            matrix.copy_((self._pairs[blocks[expert].int()].flatten(2) * factors).flatten(1).T)
        return decoded
