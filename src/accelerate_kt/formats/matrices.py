"""Quantised matrices in memory, in any format."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from accelerate_kt.formats.format import Format


@dataclasses.dataclass(frozen=True, eq=False)
class Matrices:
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
    def mT(self) -> "Matrices":
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | None) -> "Matrices":
        return self.map(lambda tensor: tensor[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrices":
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


Weights = Tensor | Matrices


def one_above_another(parts: Sequence[Matrices]) -> Matrices:
    """Where a part ends inside a block, blocks become lower and their scales repeat."""
    first, heights = parts[0], [part.values.shape[-2] for part in parts]
    height = math.gcd(first.height, *heights[:-1])
    scales = [
        part.scales.repeat_interleave(part.height // height, -2)[..., : -(-rows // height), :]
        for part, rows in zip(parts, heights, strict=True)
    ]
    values = torch.cat([part.values for part in parts], -2)
    return dataclasses.replace(first, values=values, scales=torch.cat(scales, -2), height=height)
