"""A quantized tensor in any format, the interface of a format, and helpers for writing one."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

Shape = Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Quantized matrices, [..., rows, columns], with the little of a tensor's interface that the engine needs."""

    format: "Format"
    values: Tensor  # uint8 [..., rows, bytes]
    scales: Tensor  # [..., blocks down, blocks across]. Blocks at the edges may be partial.
    columns: int
    block_rows: int
    block_columns: int
    is_transposed: bool = False  # then it stands for [..., columns, rows]

    @property
    def shape(self) -> torch.Size:
        *stack, rows, _ = self.values.shape
        return torch.Size([*stack, self.columns, rows] if self.is_transposed else [*stack, rows, self.columns])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @property
    def mT(self) -> "QuantizedTensor":
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | None) -> "QuantizedTensor":
        return self.map(lambda tensor: tensor[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """Apply a change of device or of leading dimensions to both the values and the scales."""
        return dataclasses.replace(self, values=change(self.values), scales=change(self.scales))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Dequantize in torch, on any device. It takes several times the result's memory, so do few experts at once."""
        rows, width = self.values.shape[-2], min(self.block_columns, self.columns)
        numbers = self.format.unpack(self.values)[..., : self.columns]
        if rest := -self.columns % width:
            numbers = torch.nn.functional.pad(numbers, (0, rest))
        scales = self.format.unpack_scales(self.scales).repeat_interleave(self.block_rows, -2)[..., :rows, :, None]
        weights = (numbers.unflatten(-1, (-1, width)) * scales).flatten(-2)[..., : self.columns]
        weights = weights.to(self.format.product_dtype(self.scales)).to(dtype)
        return weights.mT if self.is_transposed else weights


Weights = Tensor | QuantizedTensor


def concatenate_rows(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Join matrices along their rows. If a part ends inside a block, blocks get fewer rows and their scales repeat."""
    first, heights = parts[0], [part.values.shape[-2] for part in parts]
    block_rows = math.gcd(first.block_rows, *heights[:-1])
    scales = [
        part.scales.repeat_interleave(part.block_rows // block_rows, -2)[..., : -(-rows // block_rows), :]
        for part, rows in zip(parts, heights, strict=True)
    ]
    values = torch.cat([part.values for part in parts], -2)
    return dataclasses.replace(first, values=values, scales=torch.cat(scales, -2), block_rows=block_rows)


class Format(ABC):
    """A quantization format: numbers of few bits, with a scale for each block of them."""

    name: ClassVar[str]
    element: ClassVar[str]  # what the C++ kernel calls these numbers. With a name that it lacks, torch dequantizes.
    bytes_per_weight: float

    @abstractmethod
    def unpack(self, values: Tensor) -> Tensor:
        """Turn uint8 [..., bytes] into the unscaled numbers, as fp32 [..., columns or more]."""

    def unpack_scales(self, scales: Tensor) -> Tensor:
        """Turn the stored scales into fp32 factors."""
        return scales.float()

    def product_dtype(self, scales: Tensor) -> torch.dtype:
        """Return the type to which a number times its scale is rounded."""
        return torch.float32


class Quantizer(Format):
    """A format into which weights can be quantized as they load."""

    @abstractmethod
    def quantize(self, weights: Tensor) -> QuantizedTensor:
        """Quantize [..., rows, columns]."""


class CheckpointFormat(Format):
    """A format of published checkpoints, which store weight `w` as one tensor `w + suffix` for each suffix."""

    suffixes: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[torch.dtype, ...]]  # that the first tensor may have

    @abstractmethod
    def shape(self, packed: Shape) -> Shape:
        """Return the weight's shape, given that of the first tensor."""

    @abstractmethod
    def view(self, *stored: Tensor) -> QuantizedTensor:
        """View the stored tensors, in the order of `suffixes`, in the shape that an unquantized checkpoint has."""


def require_settings(settings: Mapping[str, Any], **allowed: Sequence[object]) -> None:
    """Raise unless each named key of a `quantization_config` has one of its allowed values."""
    for name, values in allowed.items():
        if (value := settings.get(name) or None) not in values:
            raise ValueError(f"`{name}` is {value!r}, and only {values[0]!r} can be read")


def require_scales(scales: Tensor, shape: Shape, is_right_type: bool) -> None:
    """Raise unless the scales have this shape and the right type."""
    if scales.shape != tuple(shape) or not is_right_type:
        raise ValueError(f"its scales are {scales.dtype} {list(scales.shape)}, which does not fit the format")


def in_groups(weights: Tensor, size: int) -> Tensor:
    """Copy [..., columns] into fp32 [..., groups, size]. Zeros fill up the last group."""
    groups = weights.new_zeros(*weights.shape[:-1], -(-weights.shape[-1] // size) * size, dtype=torch.float32)
    groups[..., : weights.shape[-1]] = weights
    return groups.unflatten(-1, (-1, size))


def nibbles(values: Tensor) -> Tensor:
    """Split uint8 [..., bytes] into [..., 2 * bytes] four-bit codes, the low half of each byte first."""
    return torch.stack([values & 15, values >> 4], -1).flatten(-2)
