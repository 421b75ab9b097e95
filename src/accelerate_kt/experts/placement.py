"""Keeping host parameters on the host, and out of sight of code that would move or shard them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accelerate_kt.experts.layer import Slot


def keep_on_host(slots: Iterable[Slot]) -> None:
    """Move the parameters to the host. From now on `.to()` can change their type, but not their device."""
    for module in {slot.module for slot in slots}:
        nn.Module._apply(module, lambda tensor: tensor if tensor.is_meta else tensor.cpu(), recurse=False)
        vars(module)["_apply"] = _ApplyOnHost(module)


class _ApplyOnHost:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        for child in self._module.children() if recurse else ():
            child._apply(convert)

        def convert_type(tensor: Tensor) -> Tensor:
            return tensor.to(convert(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype)

        return nn.Module._apply(self._module, convert_type, recurse=False)


def give_fp32_masters(slots: Iterable[Slot]) -> None:
    """An optimizer step is often smaller than the gap between two 16-bit numbers, and would be rounded away."""
    for module in {slot.module for slot in slots if slot.parameter.requires_grad and slot.parameter.itemsize < 4}:
        frozen = [Slot(module, name) for name, p in module.named_parameters(recurse=False) if not p.requires_grad]
        with hidden(frozen):
            nn.Module._apply(module, Tensor.float, recurse=False)


def hidden(slots: Iterable[Slot]) -> AbstractContextManager[None]:
    return substituted(dict.fromkeys(slots))


@contextmanager
def substituted(values: Mapping[Slot, Any]) -> Iterator[None]:
    originals = {slot: slot.parameter for slot in values}
    for slot, value in values.items():
        slot.module._parameters[slot.name] = value
    try:
        yield
    finally:
        for slot, parameter in originals.items():
            slot.module._parameters[slot.name] = parameter
