"""Losses over the whole sequence, from each rank's part.

Every rank gets the whole value, and its tokens get the sum of the ranks' gradients. FSDP2 then averages, and host
experts divide by the number of ranks, so nothing else needs scaling.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accelerate_kt.context_parallel.models import transformers_models
from accelerate_kt.context_parallel.split import IGNORED_LABEL, Split, shifted
from accelerate_kt.utils.overriding import overridden

_ROUTER_LOSS = "load_balancing_loss_func"
_MIXTRAL = "transformers.models.mixtral.modeling_mixtral"  # TRL takes the function from here for every family


@contextmanager
def whole_sequence_losses(models: Iterable[nn.Module]) -> Iterator[None]:
    families = {
        base.__module__ for model in models for part in transformers_models(model) for base in type(part).__mro__
    }
    if families and "trl" in sys.modules:
        families.add(importlib.import_module(_MIXTRAL).__name__)
    with ExitStack() as stack:
        for name in ("cross_entropy", "nll_loss"):
            stack.enter_context(overridden(F, **{name: _mean_over_whole_sequence(getattr(F, name))}))
        for family in map(sys.modules.get, families):
            function = getattr(family, _ROUTER_LOSS, None)
            if function and {"gate_logits", "attention_mask"} <= inspect.signature(function).parameters.keys():
                stack.enter_context(overridden(family, **{_ROUTER_LOSS: _router_loss_over_whole_sequence(function)}))
        yield


@functools.cache  # the same object at every step, or torch.compile would compile again
def _mean_over_whole_sequence(label_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A mean for each rank would give more weight to the tokens of a rank that has few labels."""
    signature = inspect.signature(label_loss)

    @torch.compiler.disable
    def whole(*args: Any, **kwargs: Any) -> Tensor:
        split, given = Split.active, signature.bind(*args, **kwargs).arguments
        target, weight = given["target"], given.get("weight")
        if split is not None and split.is_first:
            _require_shifted_before(split, target)
        is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
        if split is None or is_legacy or given.get("reduction", "mean") != "mean":
            return label_loss(**given)
        losses = label_loss(**given | {"reduction": "none"})
        if target.is_floating_point():
            counted = torch.ones_like(losses)
        else:
            counted = target != given.get("ignore_index", IGNORED_LABEL)
            counted = counted if weight is None else weight[target[counted]]
        total, count = split.total(torch.stack([losses.sum(dtype=torch.float32), counted.sum(dtype=torch.float32)]))
        return (total / count).to(losses.dtype)

    return whole


def _require_shifted_before(split: Split, target: Tensor) -> None:
    def holds(labels: Tensor) -> bool:
        return labels.numel() == target.numel() and torch.equal(labels.flatten().to(target), target.flatten())

    for buffer in split.buffers:
        is_shifted_here = holds(buffer.tensor.narrow(buffer.dim, 1, split.width - 1))
        if buffer.dim == buffer.whole.ndim - 1 and buffer.whole.dtype == target.dtype:  # as Transformers shifts
            is_right = holds(split.take(shifted(buffer.whole), -1, IGNORED_LABEL)) or holds(buffer.tensor)
            is_shifted_here |= holds(shifted(buffer.tensor)) and not is_right
        if is_shifted_here:
            raise ValueError(
                "Labels were shifted inside the context parallel block, where a token's neighbor may be on another "
                "rank. Shift them before the block, and list the result in `buffers`."
            )


@functools.cache
def _router_loss_over_whole_sequence(router_loss: Callable[..., Any]) -> Callable[..., Any]:
    """A router's loss is a product of two means over tokens, so it is not the mean of the ranks' own."""
    signature = inspect.signature(router_loss)

    @torch.compiler.disable
    def whole(*args: Any, **kwargs: Any) -> Any:
        split, given = Split.active, signature.bind(*args, **kwargs).arguments
        layers = given["gate_logits"]
        if split is None or not isinstance(layers, tuple) or not all(isinstance(layer, Tensor) for layer in layers):
            return router_loss(**given)
        rows = (layer.reshape(-1, split.width, layer.shape[-1]) for layer in layers)
        given["gate_logits"] = tuple(split.gather(layer, 1).flatten(0, 1) for layer in rows)
        given["attention_mask"] = split.mask
        split.cache["has_router_loss"] = True
        return router_loss(**given) / (split.size if split.is_share else 1)

    return whole
