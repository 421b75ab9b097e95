"""MXFP4 as gpt-oss stores its grouped experts: 32 four-bit floats share a power of two."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.quantization.base import CheckpointFormat, QuantizedTensor, Shape, nibbles, require_scales

_EXPONENT_BIAS = 127


class Mxfp4(CheckpointFormat):
    """E2M1 values of [experts, outputs, blocks, 16 bytes], with an eight-bit exponent for each block."""

    name, element, bytes_per_weight = "mxfp4", "fp4", 1 / 2 + 1 / 32
    suffixes = ("_blocks", "_scales")
    dtypes = (torch.uint8,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        pass

    def shape(self, packed: Shape) -> Shape:
        experts, outputs, blocks, block_bytes = packed
        return experts, blocks * block_bytes * 2, outputs

    def view(self, *stored: Tensor) -> QuantizedTensor:
        blocks, scales = stored
        require_scales(scales, blocks.shape[:-1], scales.dtype == torch.uint8)
        inputs = self.shape(blocks.shape)[1]
        return QuantizedTensor(self, blocks.flatten(-2), scales, inputs, 1, 2 * blocks.shape[-1]).mT

    def unpack(self, values: Tensor) -> Tensor:
        # The low three bits count through 0, 0.5, 1, 1.5, 2, 3, 4 and 6. The fourth is the sign.
        codes = nibbles(values)
        # Moved to the end of an fp16's exponent, the three bits give those numbers times 2**-14.
        halves = torch.stack([torch.zeros_like(codes), (codes & 7) << 1 | (codes & 8) << 4], -1).flatten(-2)
        return halves.view(torch.float16).float().mul_(2.0**14)

    def unpack_scales(self, scales: Tensor) -> Tensor:
        return torch.exp2(scales.float() - _EXPONENT_BIAS)
