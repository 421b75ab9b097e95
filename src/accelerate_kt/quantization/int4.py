"""Symmetric int4, two to a byte, with a scale for each group of a row."""

import torch
from torch import Tensor

from accelerate_kt.quantization.base import QuantizedTensor, Quantizer, in_groups, nibbles, pack_nibbles

_ZERO = 8  # values are shifted, and not in two's complement
_GROUP = 32


class Int4(Quantizer):
    """Four-bit integers, with a bf16 scale for every 32."""

    name = element = "int4"
    bytes_per_weight = 1 / 2 + 2 / _GROUP

    def unpack(self, values: Tensor) -> Tensor:
        return nibbles(values).float().sub_(_ZERO)

    def product_dtype(self, scales: Tensor) -> torch.dtype:
        return torch.bfloat16 if scales.dtype == torch.bfloat16 else torch.float32  # as in compressed-tensors

    def quantize(self, weights: Tensor) -> QuantizedTensor:
        groups = in_groups(weights, _GROUP)
        # A group's largest weight becomes -8, whatever its sign, so that all 16 levels are in use.
        low, high = groups.amin(-1), groups.amax(-1)
        scales = (torch.where(high > -low, high, low) / -_ZERO).bfloat16()
        groups.div_(torch.where(scales == 0, 1, scales).float()[..., None])
        codes = groups.round_().clamp_(-_ZERO, _ZERO - 1).add_(_ZERO).to(torch.int8).flatten(-2)
        return QuantizedTensor(self, pack_nibbles(codes), scales, weights.shape[-1], 1, _GROUP)
