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
from accelerate_kt.patches.instances import (
    CONTEXT_PARALLEL_CROSS_ENTROPY,
    CONTEXT_PARALLEL_NLL_LOSS,
    CONTEXT_PARALLEL_ROUTER_LOSS,
)

_MIXTRAL = "transformers.models.mixtral.modeling_mixtral"  # TRL takes the function from here for every family


@contextmanager
def whole_sequence_losses(models: Iterable[nn.Module]) -> Iterator[None]:
    """Make cross entropy, NLL and the models' router losses cover the whole sequence inside the block."""
    families = {
        base.__module__ for model in models for part in transformers_models(model) for base in type(part).__mro__
    }
    if families and "trl" in sys.modules:
        families.add(importlib.import_module(_MIXTRAL).__name__)
    with ExitStack() as stack:
        for patch in (CONTEXT_PARALLEL_CROSS_ENTROPY, CONTEXT_PARALLEL_NLL_LOSS):
            stack.enter_context(patch.during(F, _mean_over_whole_sequence(getattr(F, patch.name))))
        for family in map(sys.modules.get, families):
            function = getattr(family, CONTEXT_PARALLEL_ROUTER_LOSS.name, None)
            if function and {"gate_logits", "attention_mask"} <= inspect.signature(function).parameters.keys():
                stack.enter_context(
                    CONTEXT_PARALLEL_ROUTER_LOSS.during(family, _router_loss_over_whole_sequence(function))
                )
        yield


@functools.cache  # the same object at every step, or torch.compile would compile again
def _mean_over_whole_sequence(label_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a loss so that its mean is over the labels of all the sequence's ranks."""
    signature = inspect.signature(label_loss)

    @torch.compiler.disable
    def loss(*args: Any, **kwargs: Any) -> Tensor:
        split, given = Split.active, signature.bind(*args, **kwargs).arguments
        target, weight = given["target"], given.get("weight")
        if split is not None and split.is_first_call:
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
        total, count = split.all_reduce(
            torch.stack([losses.sum(dtype=torch.float32), counted.sum(dtype=torch.float32)])
        )
        return (total / count).to(losses.dtype)

    return loss


def _require_shifted_before(split: Split, target: Tensor) -> None:
    """Refuse a target that is a buffer shifted by one token within this rank's part."""

    def holds(labels: Tensor) -> bool:
        return labels.numel() == target.numel() and torch.equal(labels.flatten().to(target), target.flatten())

    for buffer in split.buffers:
        is_shifted_here = holds(buffer.tensor.narrow(buffer.dim, 1, split.local_length - 1))
        if buffer.dim == buffer.whole.ndim - 1 and buffer.whole.dtype == target.dtype:  # as Transformers shifts
            is_right = holds(split.local_part(shifted(buffer.whole), -1, IGNORED_LABEL)) or holds(buffer.tensor)
            is_shifted_here |= holds(shifted(buffer.tensor)) and not is_right
        if is_shifted_here:
            raise ValueError(
                "Labels were shifted inside the context parallel block, where a token's neighbor may be on another "
                "rank. Shift them before the block, and list the result in `buffers`."
            )


@functools.cache
def _router_loss_over_whole_sequence(router_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a router's load-balancing loss so that it gets the router logits of the whole sequence."""
    signature = inspect.signature(router_loss)

    @torch.compiler.disable
    def loss(*args: Any, **kwargs: Any) -> Tensor:
        split, given = Split.active, signature.bind(*args, **kwargs).arguments
        layers = given["gate_logits"]
        if split is None or not isinstance(layers, tuple) or not all(isinstance(layer, Tensor) for layer in layers):
            return router_loss(**given)
        rows = (layer.reshape(-1, split.local_length, layer.shape[-1]) for layer in layers)
        given["gate_logits"] = tuple(split.all_gather(layer, 1).flatten(0, 1) for layer in rows)
        given["attention_mask"] = split.mask
        split.has_router_loss = True
        return router_loss(**given) / (split.num_ranks if split.is_partial_loss else 1)

    return loss
