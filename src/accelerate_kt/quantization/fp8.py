"""FP8 with one scale for each block, each row or each matrix, as in DeepSeek, Qwen3, GLM-4.5, ModelOpt and MXFP8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from accelerate_kt.quantization.base import CheckpointFormat, QuantizedTensor, Shape, in_grid


class Fp8(CheckpointFormat):
    """E4M3 values. `block` is the [rows, columns] that share a scale, unless a whole row or matrix does."""

    name = element = "fp8"
    # All these scales multiply, `_scale_inv` despite its name.
    spellings = (("", "_scale_inv"), ("", "_scale"), ("", ".scale"), ("", ".qscale_weight"))
    dtypes = (torch.float8_e4m3fn,)

    def __init__(self, block: Sequence[int] | None = None, scale_bytes: int = 4) -> None:
        self._blocks = [(block[0], block[1])] if block else []
        self.bytes_per_weight = 1 + (scale_bytes / (block[0] * block[1]) if block else 0)

    def shape(self, packed: Shape) -> Shape:
        return packed

    def view(self, *stored: Tensor) -> QuantizedTensor:
        weight, scales = stored
        rows, columns = weight.shape[-2:]
        scales, block = in_grid(scales, weight.shape, [*self._blocks, (1, columns), (rows, columns)])
        return QuantizedTensor(self, weight.view(torch.uint8), scales, columns, *block)

    def unpack(self, values: Tensor) -> Tensor:
        return values.view(torch.float8_e4m3fn).float()

    def numbers(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.view(torch.float8_e4m3fn).to(dtype)
