"""Shards the frozen copy of an adapter that TRL adds to a model, even if an earlier trainer has sharded that model."""

import functools
from typing import Any

from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from accelerate_kt.experts.attach import host_slots
from accelerate_kt.experts.layer import Slot
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.experts.shards import owner_of, split_parameter
from accelerate_kt.fsdp2.units import reshard

_COPY, _ORIGINAL = "ref", "default"  # TRL's names


def allow_reference_adapter(model: nn.Module, fsdp_plugin: Any) -> None:
    if hasattr(type(model), "disable_adapter"):  # a PeftModel
        vars(model)["add_adapter"] = functools.partial(_add_adapter, model, fsdp_plugin)


def _add_adapter(model: Any, fsdp_plugin: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """Collective. Each new matrix is spread over ranks as the one that TRL will copy into it is."""
    reshard(model)
    type(model).add_adapter(model, adapter_name, *args, **kwargs)
    if adapter_name != _COPY or _ORIGINAL not in model.peft_config:
        return
    on_host = {slot.module for slot in host_slots(model)}
    for factors in [module for module in model.modules() if isinstance(module, nn.ModuleDict) and _COPY in module]:
        copy, original = factors[_COPY], factors[_ORIGINAL]
        for name, like in original.named_parameters(recurse=False):
            parameter = Slot(copy, name).parameter
            parameter.data = parameter.data.to(like.device, like.dtype)
            if original in on_host:
                setattr(copy, name, split_parameter(parameter, owner_of(like), host_ranks()))
        if original not in on_host and isinstance(shard := next(original.parameters(), None), DTensor):
            policy = fsdp_plugin.mixed_precision_policy or MixedPrecisionPolicy()
            fully_shard(copy, mesh=shard.device_mesh, mp_policy=policy, offload_policy=fsdp_plugin.cpu_offload)
