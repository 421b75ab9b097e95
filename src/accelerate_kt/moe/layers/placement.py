"""Keeps host parameters on the host, and out of sight of code that would move or shard them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, CpuOffload, ModelHook, SequentialHook, remove_hook_from_module
from torch import Tensor, nn

from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.layers.lean import is_lean
from accelerate_kt.patches.instances import HOST_APPLY
from accelerate_kt.patching.checks import marker


def keep_on_host(slots: Iterable[Slot]) -> None:
    """Move the parameters to the host. From now on `.to()` can change their dtype, but not their device."""
    for module in {slot.module for slot in slots}:
        nn.Module._apply(module, lambda tensor: tensor if tensor.is_meta else tensor.cpu(), recurse=False)
        HOST_APPLY.install(module, _ApplyOnHost(module))


class _ApplyOnHost:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        for child in self._module.children() if recurse else ():
            child._apply(convert)

        def convert_type(tensor: Tensor) -> Tensor:
            return tensor.to(convert(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype)

        return nn.Module._apply(self._module, convert_type, recurse=False)


def remove_offload_hooks(modules: Iterable[nn.Module]) -> None:
    """Remove the hooks with which Accelerate spreads or offloads these modules. Offloaded weights come to the host."""
    for module in modules:
        if (outer := marker(module, "_hf_hook")) is None:
            continue
        for hook in _single_hooks(outer):
            if not isinstance(hook, AlignDevicesHook | CpuOffload):
                raise ValueError(
                    f"A {type(module).__name__} in this model has a {type(hook).__name__}, which cannot be combined "
                    "with host experts. Remove it with `accelerate.hooks.remove_hook_from_module`."
                )
            if isinstance(hook, AlignDevicesHook) and hook.offload:  # else what came from disk would stay there
                hook.original_devices = dict.fromkeys(hook.original_devices, torch.device("cpu"))
        remove_hook_from_module(module)
        if module.forward == MethodType(type(module).forward, module):
            del module.forward


def _single_hooks(hook: ModelHook) -> list[ModelHook]:
    return [each for part in hook.hooks for each in _single_hooks(part)] if isinstance(hook, SequentialHook) else [hook]


def give_fp32_masters(slots: Iterable[Slot]) -> None:
    """Upcast trainable 16-bit parameters to fp32, since most optimizer steps would be rounded away in 16 bits."""

    def needs_master(parameter: nn.Parameter) -> bool:
        return parameter.requires_grad and parameter.itemsize < 4 and not is_lean(parameter)

    for module in {slot.module for slot in slots if needs_master(slot.parameter)}:
        with hidden(Slot(module, name) for name, p in module.named_parameters(recurse=False) if not needs_master(p)):
            nn.Module._apply(module, Tensor.float, recurse=False)


def hidden(slots: Iterable[Slot]) -> AbstractContextManager[None]:
    """Take the parameters out of their modules inside a `with` block."""
    return substituted(dict.fromkeys(slots))


@contextmanager
def substituted(values: Mapping[Slot, Any]) -> Iterator[None]:
    """Put other tensors in the parameters' places inside a `with` block."""
    originals = {slot: slot.parameter for slot in values}
    for slot, value in values.items():
        slot.module._parameters[slot.name] = value
    try:
        yield
    finally:
        for slot, parameter in originals.items():
            slot.module._parameters[slot.name] = parameter
