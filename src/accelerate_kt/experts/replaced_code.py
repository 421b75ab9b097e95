"""Keeping stacked experts on the engine when a library replaces their module's forward after `prepare`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accelerate_kt.experts.formula import infer_formula, up_name
from accelerate_kt.experts.placement import keep_on_host, undispatch

if TYPE_CHECKING:
    from accelerate_kt.experts.stacked import StackedLayer


def guard_forward(layer: "StackedLayer") -> None:
    """Send the module's calls to the engine, now and whatever is later assigned to its `forward`. Safe to repeat."""
    attributes = vars(layer.module)
    if "_call_impl" not in attributes:
        # Not a forward pre-hook: torch has looked `forward` up by the time those run.
        attributes["_call_impl"] = guard = _Guard(layer)
        attributes["forward"] = guard.run


class _ReachedEngine(BaseException):
    """Ends a probe. It is no `Exception`, which the code in between might catch."""


class _Guard:
    def __init__(self, layer: "StackedLayer") -> None:
        self._layer, self._is_probing = layer, False
        self._accepted: Any = self.run

    def run(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._is_probing:
            raise _ReachedEngine
        return self._layer.forward(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._layer.module
        if module.forward != self._accepted:
            self._take_back()
        return type(module)._call_impl(module, *args, **kwargs)

    @torch.compiler.disable
    def _take_back(self) -> None:
        """A wrapper that calls the engine stays. The engine takes the place of anything else, if it can."""
        layer, module = self._layer, self._layer.module
        with torch.inference_mode(False):
            undispatch({slot.module for slot in layer.slots()})
            keep_on_host(layer.slots())
        self._is_probing = True
        try:
            layer.formula = infer_formula(layer.name, module, str(up_name(module)))
            module.forward = self.run
        except _ReachedEngine:
            pass
        finally:
            self._is_probing = False
        self._accepted = module.forward
