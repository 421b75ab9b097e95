"""LoRA on one parameter, or on all the experts that are stacked in it."""

from types import EllipsisType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Lora(NamedTuple):
    a: Tensor  # [rank, in], or [experts, rank, in]
    b: Tensor  # [out, rank], or [experts, out, rank]
    scale: float = 1.0
    is_transposed: bool = False  # the parameter is [in, out]

    @classmethod
    def zero(cls, shape: torch.Size, is_transposed: bool = False) -> "Lora":
        """Of rank 0, for a parameter of this shape."""
        *stack, rows, columns = shape
        outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
        return cls(torch.zeros(*stack, 0, inputs), torch.zeros(*stack, outputs, 0), 1.0, is_transposed)

    @classmethod
    def unflattened(cls, a: Tensor, b: Tensor, experts: int, scale: float, is_transposed: bool) -> "Lora":
        """From PEFT's two matrices for all experts. A is ordered by expert, and B by rank."""
        return cls(a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1), scale, is_transposed)

    @property
    def rank(self) -> int:
        return self.b.shape[-1]

    def flattened(self) -> tuple[Tensor, Tensor]:
        return (self.a, self.b) if self.a.ndim == 2 else (self.a.flatten(0, 1), self.b.permute(1, 2, 0).flatten(1))

    def fitted(self, rank: int, scale: float) -> "Lora":
        """The same update, with a higher rank and another scale."""
        b = self.b if scale == self.scale else self.b.float() * (self.scale / scale)
        a, b = F.pad(self.a, (0, 0, 0, rank - self.rank)), F.pad(b, (0, rank - self.rank))
        return Lora(a, b, scale, self.is_transposed)

    def outputs(self, rows: slice) -> "Lora":
        """The update of some outputs, without the ranks that do not reach them."""
        b = self.b[..., rows, :]
        used = b.flatten(0, -2).any(0)
        return self._replace(a=self.a[..., used, :], b=b[..., used])

    def delta(self, rows: slice | EllipsisType) -> Tensor:
        """What it adds to `parameter[rows]`, in fp32."""
        left, right = (self.a.mT, self.b.mT) if self.is_transposed else (self.b, self.a)
        return (left[rows].float() * self.scale) @ (right[rows] if right.ndim == 3 else right).float()
