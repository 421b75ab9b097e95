"""Quantized matrices in memory, in any format.

What every format offers.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Has the little of a tensor's interface that the engine needs. Leading dimensions count matrices."""

    format: "Format"
    values: Tensor  # uint8 [..., rows, bytes]
    scales: Tensor  # [..., blocks down, blocks across]. Those at the edges may be partial.
    columns: int
    height: int
    width: int
    is_transposed: bool = False  # it stands for [..., columns, rows]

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
        return dataclasses.replace(self, values=change(self.values), scales=change(self.scales))

    def decoded(self, dtype: torch.dtype) -> Tensor:
        """On the way it takes several times the result's memory, so decode one expert at a time."""
        rows, width = self.values.shape[-2], min(self.width, self.columns)
        numbers = self.format.numbers(self.values)[..., : self.columns]
        if rest := -self.columns % width:
            numbers = torch.nn.functional.pad(numbers, (0, rest))
        factors = self.format.factors(self.scales).repeat_interleave(self.height, -2)[..., :rows, :, None]
        weights = (numbers.unflatten(-1, (-1, width)) * factors).flatten(-2)[..., : self.columns]
        weights = weights.to(self.format.product_type(self.scales)).to(dtype)
        return weights.mT if self.is_transposed else weights


Weights = Tensor | QuantizedTensor


def concatenate_rows(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Where a part ends inside a block, blocks become lower and their scales repeat."""
    first, heights = parts[0], [part.values.shape[-2] for part in parts]
    height = math.gcd(first.height, *heights[:-1])
    scales = [
        part.scales.repeat_interleave(part.height // height, -2)[..., : -(-rows // height), :]
        for part, rows in zip(parts, heights, strict=True)
    ]
    values = torch.cat([part.values for part in parts], -2)
    return dataclasses.replace(first, values=values, scales=torch.cat(scales, -2), height=height)


Shape = Sequence[int]


class Format(ABC):
    """Small numbers, with a scale for each block of them."""

    name: ClassVar[str]
    element: ClassVar[str]  # what the compiled kernel calls these numbers. With a name that it lacks, torch decodes.
    bytes_per_weight: float

    @abstractmethod
    def numbers(self, values: Tensor) -> Tensor:
        """In fp32, from bytes."""

    def factors(self, scales: Tensor) -> Tensor:
        return scales.float()

    def product_type(self, scales: Tensor) -> torch.dtype:
        """To which a weight is rounded."""
        return torch.float32


class Quantizer(Format):
    """One into which weights can be narrowed as they load."""

    @abstractmethod
    def encode(self, weights: Tensor) -> QuantizedTensor: ...


class CheckpointFormat(Format):
    """In a checkpoint, weight `w` is one tensor for each suffix, named `w + suffix`. Methods take them in order."""

    suffixes: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[torch.dtype, ...]]  # that the first may have

    @abstractmethod
    def shape(self, packed: Shape) -> Shape:
        """Of the weight, from that of the first tensor."""

    @abstractmethod
    def matrices(self, *stored: Tensor) -> QuantizedTensor:
        """A view of the stored tensors, in the shape that an unquantized checkpoint has."""


def require_settings(settings: Mapping[str, Any], **allowed: Sequence[Any]) -> None:
    for name, values in allowed.items():
        if (value := settings.get(name) or None) not in values:
            raise ValueError(f"`{name}` is {value!r}, and only {values[0]!r} can be read")


def require_scales(scales: Tensor, shape: Shape, is_right_type: bool) -> None:
    if scales.shape != tuple(shape) or not is_right_type:
        raise ValueError(f"its scales are {scales.dtype} {list(scales.shape)}, which does not fit the format")


def in_groups(weights: Tensor, size: int) -> Tensor:
    """A copy in fp32, with each row cut into groups. Zeros fill up the last."""
    groups = weights.new_zeros(*weights.shape[:-1], -(-weights.shape[-1] // size) * size, dtype=torch.float32)
    groups[..., : weights.shape[-1]] = weights
    return groups.unflatten(-1, (-1, size))


def nibbles(values: Tensor) -> Tensor:
    """The low half of each byte first."""
    return torch.stack([values & 15, values >> 4], -1).flatten(-2)
