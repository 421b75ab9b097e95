"""Activation checkpointing under FSDP2."""

import functools
from collections.abc import Callable
from typing import Any

from accelerate.utils import fsdp_utils
from torch import nn

from accelerate_kt.fsdp2.plan import own_plan, plan_for, planned_layers
from accelerate_kt.fsdp2.presharded import sharded_by_transformers


def layer_policy(plugin: Any, model: nn.Module) -> Callable[[nn.Module], bool] | None:
    """Which modules to checkpoint, if a plan decides."""
    plan = own_plan(model) if sharded_by_transformers(model) else plan_for(plugin, model)
    layers = planned_layers(plan, model) if plan else None
    return layers.__contains__ if layers else None


def apply_checkpointing(upstream: Callable[..., nn.Module], accelerator: Any, model: nn.Module) -> nn.Module:
    if fsdp_utils.fsdp2_prepare_auto_wrap_policy(accelerator.state.fsdp_plugin, model) is None:
        raise ValueError(
            f"`activation_checkpointing` wraps layers, but nothing names those of {type(model).__name__}. Set "
            "`fsdp_plan`, or `auto_wrap_policy` to TRANSFORMER_BASED_WRAP."
        )
    model = upstream(accelerator, model)
    # Upstream recomputes with other dropout masks than the forward pass had, so the gradients would be wrong.
    for module in model.modules():
        if isinstance(checkpoint := vars(module).get("checkpoint_fn"), functools.partial):
            vars(module)["checkpoint_fn"] = functools.partial(checkpoint, preserve_rng_state=True)
    return model
