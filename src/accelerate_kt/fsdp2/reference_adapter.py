"""Shards the frozen copy of an adapter that TRL adds to a model, even if an earlier trainer has sharded that model."""

import functools
from typing import Any

from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from accelerate_kt.distributed.groups import expert_parallel_group
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.moe.attach import host_slots
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.parallel.sharding import owner_of, split_parameter

_COPY, _ORIGINAL = "ref", "default"  # TRL's names


def allow_reference_adapter(model: nn.Module, fsdp_plugin: Any) -> None:
    if hasattr(type(model), "disable_adapter"):  # a PeftModel
        vars(model)["add_adapter"] = functools.partial(_add_adapter, model, fsdp_plugin)


def _add_adapter(model: Any, fsdp_plugin: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """Collective. Each new matrix is spread over ranks as the one that TRL will copy into it is."""
    is_copy = adapter_name == _COPY and _ORIGINAL in model.peft_config
    if is_copy:
        _require_only_factors(model.peft_config[_ORIGINAL])
    reshard(model)
    type(model).add_adapter(model, adapter_name, *args, **kwargs)
    on_host = {slot.module for slot in host_slots(model)}
    for layer, factors in _holders_of_copies(model) if is_copy else ():
        copy, original = factors[_COPY], factors[_ORIGINAL]
        for name, like in original.named_parameters(recurse=False):
            parameter = Slot(copy, name).parameter
            parameter.data = parameter.data.to(like.device, like.dtype)
            if original in on_host:
                setattr(copy, name, split_parameter(parameter, owner_of(like), expert_parallel_group()))
        if original not in on_host and isinstance(shard := next(original.parameters(), None), DTensor):
            policy = fsdp_plugin.mixed_precision_policy or MixedPrecisionPolicy()
            fully_shard(copy, mesh=shard.device_mesh, mp_policy=policy, offload_policy=fsdp_plugin.cpu_offload)
            layer.register_forward_pre_hook(functools.partial(_gather, copy))


def _holders_of_copies(model: nn.Module) -> list[tuple[nn.Module, nn.ModuleDict]]:
    parts = [(layer, part) for layer in model.modules() for part in layer.children()]
    return [(layer, part) for layer, part in parts if isinstance(part, nn.ModuleDict) and _COPY in part]


def _gather(factor: Any, layer: nn.Module, args: Any) -> None:
    """For LoRA on a bare parameter, such as a router's, PEFT reads a factor's weight without calling the factor."""
    factor.unshard()


def _require_only_factors(config: Any) -> None:
    if options := [name for name in ("modules_to_save", "trainable_token_indices") if getattr(config, name, None)]:
        raise ValueError(
            f"An adapter with `{options[0]}` cannot be copied as a reference once its model is sharded. Save it, and "
            "give the next trainer a model that you have loaded again with `PeftModel.from_pretrained`."
        )
