"""Checking the engine's reading of a LoRA adapter against PEFT's own forward pass, on a miniature of its wrapper."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Delta = Callable[[Any, str], Tensor]  # from a wrapper and an adapter's name to what it adds to the weight


class _Weight(nn.Module):
    """Stands for the experts, and returns the weight that they would compute with."""

    def __init__(self, name: str, values: Tensor) -> None:
        super().__init__()
        self._name = name
        self.register_parameter(name, nn.Parameter(values, requires_grad=False))

    def forward(self, _: Tensor) -> Tensor:
        return getattr(self, self._name).clone()


def require_same_as_peft(layer: str, wrapper: Any, delta: Delta) -> None:
    """Raise unless PEFT adds `delta` to the weight, and only in `_activate_lora`, which the engine replaces."""
    cause = None
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            if all(_agrees(wrapper, adapter, delta) for adapter in wrapper.lora_A):
                return
    except Exception as error:  # a changed library fails in whatever way it likes
        cause = error
    raise RuntimeError(
        f"With PEFT {sys.modules['peft'].__version__}, LoRA on `{layer}.{wrapper.parameter_name}` does not compute "
        "what the expert engine would. Install the release of PEFT that accelerate-kt's constraints.txt names, or a "
        "newer accelerate-kt. Or leave the experts out of `target_parameters`."
    ) from cause


def _agrees(wrapper: Any, adapter: str, delta: Delta) -> bool:
    small = _miniature(wrapper, adapter)
    weight, tokens = small.get_param().clone(), torch.zeros(1, 1)
    theirs, ours = small(tokens), weight + delta(small, adapter)
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=1e-4, atol=1e-4 * float(ours.abs().max())):
        return False
    activated: list[list[str]] = []
    vars(small)["_activate_lora"] = lambda adapters: activated.append(list(adapters)) or torch.no_grad()  # type: ignore[func-returns-value]
    return torch.equal(small(tokens), weight) and activated == [[adapter]]


def _miniature(wrapper: Any, adapter: str) -> Any:
    """A copy with all the wrapper's settings and only this adapter, active, on random matrices of a few values."""
    generator = torch.Generator().manual_seed(0)
    sizes = {wrapper.in_features: 3, wrapper.out_features: 4}
    experts, *matrix = wrapper.get_param().shape

    def factor(*shape: int) -> nn.ModuleDict:
        linear = nn.Linear(shape[1], shape[0], bias=False, device="meta")
        linear.weight = nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float32))
        return nn.ModuleDict({adapter: linear})

    small, rows = copy.copy(wrapper), len(wrapper.lora_A[adapter].weight)
    vars(small).update(vars(nn.Module()))  # no hooks, and no children in common
    for name, child in wrapper.named_children():
        small.add_module(name, None if name in ("base_layer", "lora_A", "lora_B") else copy.deepcopy(child))
    vars(small).pop("forward", None)
    weight = torch.randn(experts, *(sizes[size] for size in matrix), generator=generator, dtype=torch.float32)
    small.base_layer = _Weight(wrapper.parameter_name, weight)
    small.in_features, small.out_features = sizes[wrapper.in_features], sizes[wrapper.out_features]
    small.lora_A, small.lora_B = factor(rows, small.in_features), factor(small.out_features, rows)
    small.merged_adapters = []
    small.enable_adapters(True)
    small.set_adapter(adapter)
    return small
