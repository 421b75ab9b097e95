"""What every format offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

Shape = Sequence[int]


class Format(ABC):
    """A weight `w` is stored as one tensor for each suffix, named `w + suffix`. Methods take them in that order."""

    suffixes: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[torch.dtype, ...]]  # that the first may have

    @abstractmethod
    def shape(self, packed: Shape) -> Shape:
        """Of the weight, from that of the first tensor."""

    @abstractmethod
    def decode(self, *stored: Tensor) -> Tensor:
        """The weight in bf16, laid out as an unquantised checkpoint has it."""


def require_settings(settings: Mapping[str, Any], **allowed: Sequence[Any]) -> None:
    for name, values in allowed.items():
        if (value := settings.get(name) or None) not in values:
            raise ValueError(f"`{name}` is {value!r}, and only {values[0]!r} can be read")


def require_scales(scales: Tensor, shape: Shape, is_right_type: bool) -> None:
    if scales.shape != tuple(shape) or not is_right_type:
        raise ValueError(f"its scales are {scales.dtype} {list(scales.shape)}, which does not fit the format")
