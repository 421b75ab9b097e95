"""Activation checkpointing under FSDP2."""

import functools
from collections.abc import Callable

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import fsdp_utils
from torch import nn

from accelerate_kt.fsdp2.plan import own_plan, plan_for, planned_layers
from accelerate_kt.fsdp2.presharded import sharded_by_transformers
from accelerate_kt.patches.instances import CHECKPOINT_FN
from accelerate_kt.patching.patch import Original


def layer_policy(plugin: FullyShardedDataParallelPlugin, model: nn.Module) -> Callable[[nn.Module], bool] | None:
    """Return a predicate for the modules to checkpoint, or None if no FSDP plan names any."""
    plan = own_plan(model) if sharded_by_transformers(model) else plan_for(plugin, model)
    layers = planned_layers(plan, model) if plan else None
    return layers.__contains__ if layers else None


def apply_checkpointing(upstream: Original, accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """Wrap the model's layers as upstream does, but so that recomputation replays the random state."""
    if fsdp_utils.fsdp2_prepare_auto_wrap_policy(accelerator.state.fsdp_plugin, model) is None:
        raise ValueError(
            f"`activation_checkpointing` wraps layers, but nothing names those of {type(model).__name__}. Set "
            "`fsdp_plan`, or `auto_wrap_policy` to TRANSFORMER_BASED_WRAP."
        )
    model = upstream(accelerator, model)
    for module in model.modules():
        if isinstance(checkpoint := vars(module).get("checkpoint_fn"), functools.partial):
            CHECKPOINT_FN.install(module, functools.partial(checkpoint, preserve_rng_state=True))
    return model
