"""Starts a block's shared expert on the GPU before the host computes the routed ones, if the model calls it after."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from accelerate_kt.patches.instances import SHARED_EXPERT_FORWARD

_NAMES = ("shared_experts", "shared_expert", "shared_mlp")


class SharedExpert:
    """Runs a shared expert early on its block's input. The model's own call gets that result for that input."""

    def __init__(self, block: nn.Module, module: nn.Module) -> None:
        self._module = module
        self._inputs: Tensor | None = None
        self._early: tuple[Tensor, int, Tensor] | None = None  # its input, that input's version, and its result
        # Not the bound method, which pickle would look up again by name, and find this one's `_call`.
        self._forward: Callable[..., Any] = vars(module).get("forward", functools.partial(type(module).forward, module))
        block.register_forward_pre_hook(self._enter_block)
        block.register_forward_hook(self._leave_block, always_call=True)
        SHARED_EXPERT_FORWARD.install(module, functools.partial(SharedExpert._call, self))

    @classmethod
    def of(cls, block: nn.Module, experts: nn.Module) -> "SharedExpert | None":
        """Take over the shared expert of one of Transformers' blocks, if its code names that after the `experts`.

        This is read from the code, and not learned from a pass, because a replayed pass must keep its order.
        """
        forward = type(block).forward
        if not forward.__module__.startswith("transformers.") or "forward" in vars(block):
            return None
        children = [(name, block._modules.get(name)) for name in forward.__code__.co_names]
        called = [(name, child) for name, child in children if child is not None]
        routed = next((index for index, (_, child) in enumerate(called) if experts in child.modules()), len(called))
        return next((cls(block, child) for name, child in called[routed + 1 :] if name in _NAMES), None)

    def start(self) -> None:
        """Queue the shared expert's work, unless hooks must run before it, as FSDP2's do."""
        module, inputs, self._inputs = self._module, self._inputs, None
        if inputs is not None and not module._forward_pre_hooks and not module._forward_hooks:
            self._early = inputs, _version(inputs), self._forward(inputs)

    def _enter_block(self, block: nn.Module, args: tuple[object, ...]) -> None:
        self._inputs = args[0] if args and isinstance(args[0], Tensor) and args[0].is_contiguous() else None

    def _leave_block(self, *_: object) -> None:
        self._inputs = self._early = None

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        early, self._early = self._early, None
        if early is not None and len(args) == 1 and not kwargs:
            (given,), (inputs, version, result) = args, early
            is_alike = given.numel() == inputs.numel() and given.shape[-1] == inputs.shape[-1] and given.is_contiguous()
            is_same = given.data_ptr() == inputs.data_ptr() and _version(given) == version
            if is_alike and is_same and given.requires_grad == inputs.requires_grad and isinstance(result, Tensor):
                return result.reshape(*given.shape[:-1], result.shape[-1])
        return self._forward(*args, **kwargs)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
