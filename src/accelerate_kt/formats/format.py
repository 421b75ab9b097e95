"""What every format offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from accelerate_kt.formats.matrices import Matrices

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


class Encodable(Format):
    """One into which weights can be narrowed as they load."""

    @abstractmethod
    def encode(self, weights: Tensor) -> Matrices: ...


class Published(Format):
    """In a checkpoint, weight `w` is one tensor for each suffix, named `w + suffix`. Methods take them in order."""

    suffixes: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[torch.dtype, ...]]  # that the first may have

    @abstractmethod
    def shape(self, packed: Shape) -> Shape:
        """Of the weight, from that of the first tensor."""

    @abstractmethod
    def matrices(self, *stored: Tensor) -> Matrices:
        """A view of the stored tensors, in the shape that an unquantised checkpoint has."""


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
