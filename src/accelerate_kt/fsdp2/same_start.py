"""Starting every rank from rank 0's weights, as DDP does. FSDP2 alone would mix the shards of different models."""

import re
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


@torch.no_grad()
def broadcast_weights(accelerator: Any, model: nn.Module) -> None:
    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        return  # sharded already, or split for tensor parallelism: ranks are meant to differ
    plugin = accelerator.state.fsdp_plugin
    tensors: dict[str, torch.Tensor] = dict(model.named_buffers())
    if not plugin.cpu_ram_efficient_loading:  # which broadcasts parameters itself
        tensors |= model.named_parameters()
    ignored = {id(t) for module in _ignored_modules(plugin, model) for t in (*module.parameters(), *module.buffers())}
    offered = [
        (name, tensor.shape, tensor.dtype)
        for name, tensor in tensors.items()
        # A subclass, such as a quantised weight, has state that a broadcast would not carry.
        if type(tensor) in (nn.Parameter, torch.Tensor) and not tensor.is_meta and id(tensor) not in ignored
    ]
    offers: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(offers, set(offered))
    for entry in offered:
        if all(entry in offer for offer in offers):
            tensor = tensors[entry[0]]
            values = tensor.to(accelerator.device).contiguous()
            dist.broadcast(values.view(-1).view(torch.uint8), 0)  # as bytes, which every backend can send
            if values is not tensor and not torch.equal(values := values.to(tensor.device), tensor):
                tensor.data = values  # not `copy_`, which an expanded buffer refuses


def _ignored_modules(plugin: Any, model: nn.Module) -> list[nn.Module]:
    if plugin.ignored_modules is None:
        return []
    if isinstance(plugin.ignored_modules, str):
        return [module for name, module in model.named_modules() if re.fullmatch(plugin.ignored_modules, name)]
    plugin.ignored_modules = list(plugin.ignored_modules)  # upstream reads it next, and it may be a generator
    return plugin.ignored_modules
