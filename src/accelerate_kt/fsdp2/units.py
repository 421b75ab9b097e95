"""Helpers for FSDP2 units: the modules that `fully_shard` was applied to, each gathered as a whole."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from accelerate import FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from accelerate_kt.patching.checks import marker

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    class ShardedModule(FSDPModule, nn.Module):
        """A module after `fully_shard`."""


def is_sharded(model: nn.Module) -> bool:
    """Return whether the model is an FSDP2 unit, or a compiled wrapper around one."""
    return isinstance(root_unit(model), FSDPModule)


def root_unit(model: nn.Module) -> "ShardedModule":
    """Return a sharded model's outermost unit. For a compiled model that is the wrapper or the model inside it."""
    return cast("ShardedModule", model if isinstance(model, FSDPModule) else marker(model, "_orig_mod"))


def reshard(model: nn.Module) -> None:
    """Free all gathered weights, so that `parameters()` gives the shards that the optimizer holds.

    A forward pass with no backward pass leaves some units gathered.
    """
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def managed_parameters(model: nn.Module) -> Iterator["FSDPParam"]:
    """Yield FSDP2's private record of each parameter that it shards."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = marker(state, "_fsdp_param_groups")
            for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
                yield from group.fsdp_params


def fully_shard_policies(plugin: FullyShardedDataParallelPlugin) -> dict[str, Any]:
    """Return the plugin's precision and offload policies, as keyword arguments for `fully_shard`."""
    return {"mp_policy": plugin.mixed_precision_policy or MixedPrecisionPolicy(), "offload_policy": plugin.cpu_offload}
