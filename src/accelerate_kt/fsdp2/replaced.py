"""Parameters that sharding has replaced, and that a script may still hold."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary


class Replacement(NamedTuple):
    name: str
    parameter: nn.Parameter


replacements = WeakIdKeyDictionary()  # from the old parameter to its Replacement


def current(parameter: Tensor) -> Tensor:
    return replacements[parameter].parameter if parameter in replacements else parameter
