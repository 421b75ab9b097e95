"""Four-bit floats (E2M1), two to a byte: MXFP4 as in gpt-oss and DeepSeek-V4, and NVFP4."""

import torch
from torch import Tensor

from accelerate_kt.quantization.base import CheckpointFormat, QuantizedTensor, Shape, in_grid, nibbles, require_scales


class Mxfp4(CheckpointFormat):
    """Values of [..., rows, columns / 2], of which each 32 share a power of two."""

    name, element, bytes_per_weight = "mxfp4", "fp4", 1 / 2 + 1 / 32
    spellings: tuple[tuple[str, ...], ...] = (("", ".scale"), ("", "_scale_inv"), ("_packed", "_scale"))
    dtypes: tuple[torch.dtype, ...] = (torch.int8, torch.uint8)

    def shape(self, packed: Shape) -> Shape:
        return *packed[:-1], 2 * packed[-1]

    def view(self, *stored: Tensor) -> QuantizedTensor:
        values, scales = stored
        shape = self.shape(values.shape)
        scales, block = in_grid(scales, shape, [(1, 32)])
        return QuantizedTensor(self, values.view(torch.uint8), scales, shape[-1], *block)

    def unpack(self, values: Tensor) -> Tensor:
        # The low three bits count through 0, 0.5, 1, 1.5, 2, 3, 4 and 6. The fourth is the sign.
        codes = nibbles(values)
        # Moved to the end of an fp16's exponent, the three bits give those numbers times 2**-14.
        halves = torch.stack([torch.zeros_like(codes), (codes & 7) << 1 | (codes & 8) << 4], -1).flatten(-2)
        return halves.view(torch.float16).float().mul_(2.0**14)


class GptOssMxfp4(Mxfp4):
    """Values of [experts, outputs, blocks, 16 bytes], for a weight of [experts, inputs, outputs]."""

    spellings, dtypes = (("_blocks", "_scales"),), (torch.uint8,)

    def shape(self, packed: Shape) -> Shape:
        experts, outputs, blocks, block_bytes = packed
        return experts, blocks * block_bytes * 2, outputs

    def view(self, *stored: Tensor) -> QuantizedTensor:
        blocks, scales = stored
        require_scales(scales, blocks.shape[:-1], scales.dtype == torch.uint8)
        inputs = self.shape(blocks.shape)[1]
        return QuantizedTensor(self, blocks.flatten(-2), scales, inputs, 1, 2 * blocks.shape[-1]).mT


class ModelOptNvfp4(Mxfp4):
    """Values of [..., rows, columns / 2], with an E4M3 scale for each 16, times an fp32 factor for the matrix.

    In memory, each row of scales starts with the four bytes of that factor, so that matrices can be joined by rows.
    """

    name, scale_element, bytes_per_weight = "nvfp4", "scaled fp8", 1 / 2 + 1 / 16
    spellings, dtypes = (("", "_scale", "_scale_2"),), (torch.uint8,)

    def view(self, *stored: Tensor) -> QuantizedTensor:
        values, scales, factor = stored
        *stack, rows, columns = shape = self.shape(values.shape)
        require_scales(scales, (*stack, rows, -(-columns // 16)), scales.dtype == torch.float8_e4m3fn)
        factor, _ = in_grid(factor.float(), shape, [(rows, columns)])
        leading = factor.expand(*stack, rows, 1).flatten().contiguous().view(torch.uint8).view(*stack, rows, 4)
        return QuantizedTensor(self, values, torch.cat([leading, scales.view(torch.uint8)], -1), columns, 1, 16)

    def unpack_scales(self, scales: Tensor) -> Tensor:
        factors = scales[..., :4].flatten().clone().view(torch.float32).view(*scales.shape[:-1], 1)
        return scales[..., 4:].view(torch.float8_e4m3fn).float() * factors


class CompressedNvfp4(ModelOptNvfp4):
    """NVFP4 from compressed-tensors, which stores the reciprocal of the factor."""

    spellings = (("_packed", "_scale", "_global_scale"),)

    def view(self, *stored: Tensor) -> QuantizedTensor:
        values, scales, reciprocal = stored
        return super().view(values, scales, reciprocal.float().reciprocal())
