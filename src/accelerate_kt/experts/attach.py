"""Putting a model's experts on the engine."""

import torch
from torch import nn

from accelerate_kt.config import keys
from accelerate_kt.digest import digest_of, local_parts
from accelerate_kt.experts.compute import default_threads
from accelerate_kt.experts.find import find_layers
from accelerate_kt.experts.layer import Slot
from accelerate_kt.experts.placement import keep_on_host
from accelerate_kt.experts.ranks import HostRanks
from accelerate_kt.experts.registry import hosted_layers, register
from accelerate_kt.experts.shards import split_parameter


def host_slots(model: nn.Module) -> list[Slot]:
    return [slot for layer in hosted_layers(model) for slot in layer.slots()]


def attach(model: nn.Module, settings: keys.Settings) -> None:
    """Keep the model's experts, if it has any, on the host and run them there. Safe to repeat."""
    if hosted_layers(model):
        return
    layers = find_layers(model, settings.get(keys.EXPERT_MODULES))
    if not layers:
        return
    _require_undispatched(model)
    for layer in layers:
        keep_on_host(layer.slots())
        layer.first_digests = {
            slot: digest_of([local_parts(slot.parameter)]) for slot in layer.slots() if not slot.is_adapter
        }
        layer.take_over()
        register(layer)
    # For the whole process: the optimizer's step runs on the host too, and launchers allow only one thread.
    torch.set_num_threads(settings.get(keys.NUM_THREADS) or default_threads())
    # With a thread for each device, the order of host and GPU work in a backward pass would depend on timing. Ranks
    # would then disagree on the order of collectives, and two threads could replay one checkpointed layer.
    torch.autograd.set_multithreading_enabled(False)


def require_loaded(model: nn.Module) -> None:
    if any(slot.parameter.is_meta for slot in host_slots(model)):
        raise ValueError(
            "The experts are on the meta device. Load their weights, at least on rank 0, before `prepare`."
        )


def split(model: nn.Module, ranks: HostRanks) -> None:
    """Leave each rank with its part of rank 0's experts. Collective."""
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for layer in hosted_layers(model):
        owners = [rank for rank, part in enumerate(ranks.parts(layer.num_experts)) for _ in part]
        for slot in layer.slots():
            whole = slot.parameter
            if whole not in replacements:
                part = split_parameter(whole, None if slot.expert is None else owners[slot.expert], ranks)
                replacements[whole] = replacements[part] = part  # layers can share a parameter, or a module
                whole.data = whole.new_empty(0)  # an optimizer may still hold it, and with it every rank's experts
            slot.module._parameters[slot.name] = replacements[whole]
        layer.ranks = ranks


def _require_undispatched(model: nn.Module) -> None:
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise ValueError(
            "This model was spread over devices by a `device_map`, but with KT on `prepare` places it. Load it with "
            "`device_map=None`; in TRL, set `model_init_kwargs={'device_map': None}`."
        )
