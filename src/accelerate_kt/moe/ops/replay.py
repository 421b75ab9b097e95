"""Saving for a backward pass, when gradient checkpointing may replay the forward pass with other routing.

A GPU can round a near tie the other way. Checkpointing then hands the first pass's graph the replay's tensors, and
refuses them if their shapes differ. So all that depends on routing travels as one bundle, attached to a tensor of fixed
shape. The backward pass is then wholly that of the replay, as the router's own is.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from accelerate_kt.quantization.base import QuantizedTensor, Weights


def save_values(ctx: Any, *values: Weights | None) -> None:
    """`ctx.save_for_backward`, for quantized weights too."""
    ctx.quantized = {index: value for index, value in enumerate(values) if isinstance(value, QuantizedTensor)}
    ctx.save_for_backward(*(None if isinstance(value, QuantizedTensor) else value for value in values))


def saved_values(ctx: Any) -> list[Any]:
    return [ctx.quantized.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors)]


def save_routed(ctx: Any, held: Sequence[Weights | None], choices: Tensor, routed: Sequence[Tensor], plan: Any) -> None:
    """Save the weights that are `held`, and the tensors and the `plan` that follow from `choices`."""
    ctx.held_count = len(held)
    if _is_checkpointing():
        carrier = torch.empty(1, device="cpu")
        # On the storage, which is all that checkpointing keeps of a tensor.
        vars(carrier.untyped_storage())["bundle"] = [tensor.detach() for tensor in routed], plan
        ctx.choices = None
        save_values(ctx, *held, carrier)
    else:  # one by one, so that hooks can offload them
        ctx.choices, ctx.plan = choices.clone(), plan
        save_values(ctx, *held, ctx.choices, *routed)


def saved_routed(ctx: Any) -> tuple[list[Any], list[Tensor], Any]:
    """Return the `held`, `routed` and `plan` of the last run of this forward pass."""
    values = saved_values(ctx)
    held, (first, *routed) = values[: ctx.held_count], values[ctx.held_count :]
    if ctx.choices is None:
        routed, plan = first.untyped_storage().bundle
        return held, routed, plan
    if not torch.equal(first, ctx.choices):
        raise RuntimeError(
            "A forward pass was recomputed for its backward pass, and routed its tokens differently. The expert "
            "engine can follow that only under `torch.utils.checkpoint`. Use that for gradient checkpointing."
        )
    return held, routed, ctx.plan


def saving_hooks() -> Any:
    """The innermost pair of `saved_tensors_hooks`, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _is_checkpointing() -> bool:
    hooks = saving_hooks()
    return hooks is not None and getattr(hooks[1], "__module__", None) == torch.utils.checkpoint.__name__
