"""Shards the frozen copy of an adapter that TRL adds to a model which an earlier trainer has sharded.

TRL calls `add_adapter("ref", ...)`, and then copies each parameter of the "default" adapter into its twin. So each
twin must be sharded as its source is. TRL does not copy trainable tokens, and their few rows stay whole on every rank.
"""

import functools
from collections import defaultdict
from typing import TYPE_CHECKING, Any, cast

import torch
from accelerate import FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from accelerate_kt.distributed.groups import expert_parallel_group
from accelerate_kt.fsdp2.units import fully_shard_policies, reshard
from accelerate_kt.moe.attach import host_slots
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.layers.grouped import GroupedExperts
from accelerate_kt.moe.layers.placement import substituted
from accelerate_kt.moe.parallel.sharding import owner_of, split_parameter
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.patches.instances import ADD_ADAPTER

if TYPE_CHECKING:
    from peft import PeftModel

_COPY, _SOURCE = "ref", "default"  # TRL's names


def allow_reference_adapter(model: nn.Module, plugin: FullyShardedDataParallelPlugin | None) -> None:
    """Make a `PeftModel` hold the reference adapter as it does the trained one. Without `plugin`, it is not sharded."""
    if hasattr(type(model), "disable_adapter"):
        ADD_ADAPTER.install(model, functools.partial(_add_adapter, cast("PeftModel", model), plugin))


def _add_adapter(
    model: "PeftModel", plugin: FullyShardedDataParallelPlugin | None, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    """Add an adapter, and shard it if it is TRL's copy. Every rank must call it."""
    is_copy = adapter_name == _COPY and _SOURCE in model.peft_config
    reshard(model)
    with substituted(_gathered_base_weights(model) if is_copy and plugin else {}):
        type(model).add_adapter(model, adapter_name, *args, **kwargs)
    for layer in hosted_layers(model) if is_copy else ():
        if isinstance(layer, GroupedExperts):
            layer.split_copy(_COPY, _SOURCE)
    if is_copy and plugin:
        _shard_copies(model, plugin)


@torch.no_grad()
def _gathered_base_weights(model: nn.Module) -> dict[Slot, nn.Parameter]:
    """Gather the weights from which PEFT initializes `modules_to_save` and trainable tokens."""
    from peft.utils.other import AuxiliaryTrainingWrapper

    gathered, on_host = {}, {slot.module for slot in host_slots(model)}
    for path, wrapper in model.named_modules():
        for module in wrapper.original_module.modules() if isinstance(wrapper, AuxiliaryTrainingWrapper) else ():
            if isinstance(module, FSDPModule) or module in on_host:
                raise ValueError(
                    f"PEFT cannot copy `{path}` for a reference adapter, because it holds experts or an FSDP2 unit of "
                    "its own. Save the adapter, and give the next trainer a model that you have loaded again with "
                    "`PeftModel.from_pretrained`."
                )
            for name, shard in module.named_parameters(recurse=False):
                if isinstance(shard, DTensor):  # which FSDP2 may have offloaded from its mesh's device
                    whole = cast(DTensor, shard.to(shard.device_mesh.device_type)).full_tensor()
                    gathered[Slot(module, name)] = nn.Parameter(whole, requires_grad=False)
    return gathered


def _shard_copies(model: nn.Module, plugin: FullyShardedDataParallelPlugin) -> None:
    on_host = {slot.module for slot in host_slots(model)}
    by_source: dict[DTensor, dict[nn.Module, nn.Module]] = defaultdict(dict)  # several copies if their weight is tied
    for layer, adapters in _adapter_tables(model):
        copy, source = adapters[_COPY], adapters[_SOURCE]
        for name, like in source.named_parameters():
            parameter = copy.get_parameter(name)
            parameter.data = parameter.data.to(like.device, like.dtype)
            if source in on_host:
                setattr(copy, name, split_parameter(parameter, owner_of(like), expert_parallel_group()))
        if source not in on_host and isinstance(first := next(source.parameters(), None), DTensor):
            by_source[first][copy] = layer
    for shard, layers in by_source.items():
        unit = _shard_together(list(layers), shard.device_mesh, plugin)
        for layer in layers.values():
            layer.register_forward_pre_hook(functools.partial(_unshard, unit))


def _adapter_tables(model: nn.Module) -> list[tuple[nn.Module, nn.ModuleDict]]:
    """Return each PEFT layer with each of its tables that hold a copy, such as `lora_A` or `modules_to_save`."""
    children = [(layer, child) for layer in model.modules() for child in layer.children()]
    return [(layer, child) for layer, child in children if isinstance(child, nn.ModuleDict) and _COPY in child]


def _shard_together(modules: list[nn.Module], mesh: DeviceMesh, plugin: FullyShardedDataParallelPlugin) -> FSDPModule:
    """Make one unit of modules with tied weights. It may run as a root, which must be a single module."""
    first, *tied = modules
    first.tied_modules = nn.ModuleList(tied)
    unit = fully_shard(first, mesh=mesh, **fully_shard_policies(plugin))
    del first.tied_modules
    return unit


def _unshard(unit: FSDPModule, *_: object) -> None:
    """Gather a copy that is read without being called, as PEFT does with LoRA on a bare parameter."""
    unit.unshard()
