"""Symmetric int8, with a scale for each group of a row."""

import torch
from torch import Tensor

from accelerate_kt.quantization.base import QuantizedTensor, Quantizer, in_groups

_LARGEST = 127
_GROUP = 128


class Int8(Quantizer):
    """Eight-bit integers, with an fp32 scale for every 128."""

    name = element = "int8"
    bytes_per_weight = 1 + 4 / _GROUP

    def unpack(self, values: Tensor) -> Tensor:
        return values.view(torch.int8).float()

    def numbers(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.view(torch.int8)

    def quantize(self, weights: Tensor) -> QuantizedTensor:
        groups, columns = in_groups(weights, _GROUP), weights.shape[-1]
        scales = torch.maximum(groups.amax(-1), -groups.amin(-1)) / _LARGEST
        codes = groups.div_(torch.where(scales == 0, 1, scales)[..., None]).round_().flatten(-2)[..., :columns]
        return QuantizedTensor(self, codes.to(torch.int8).contiguous().view(torch.uint8), scales, columns, 1, _GROUP)
