"""Puts a model's experts on the engine."""

from pathlib import Path

import torch
from accelerate.utils import find_tied_parameters, retie_parameters
from torch import nn

from accelerate_kt.config import keys
from accelerate_kt.distributed.cpu_affinity import take_cores
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.layers.find import find_layers, lora_wrappers
from accelerate_kt.moe.layers.placement import keep_on_host, remove_offload_hooks
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.tables import host_tables
from accelerate_kt.patching.checks import marker
from accelerate_kt.patching.patch import activate
from accelerate_kt.quantization.registry import requested_format
from accelerate_kt.utils.record import update_record


def host_slots(model: nn.Module) -> list[Slot]:
    """Return the slot of every parameter that stays on the host: experts, their adapters, and lookup tables."""
    experts = [slot for layer in hosted_layers(model) for slot in layer.slots()]
    return [*experts, *host_tables(model).values()] if experts else []


def attach(model: nn.Module, settings: keys.Settings) -> None:
    """Keep the model's experts, if it has any, on the host and run them there.

    Until they are sharded, this can be repeated, to take in other settings or adapters that have been added.
    """
    layers = hosted_layers(model) or find_layers(model, settings.get(keys.EXPERT_MODULES))
    if not layers or any(layer.ranks is not None for layer in layers):
        return
    _undo_device_map(model)
    requested, wrappers = requested_format(settings.get(keys.EXPERT_WEIGHT_FORMAT)), lora_wrappers(model)
    retains = settings.get(keys.ACTIVATION_POLICY_KEY, {}).get("cpu") == "retain"
    folder = settings.get(keys.EXPERT_CACHE)
    for layer in layers:
        layer.cache_folder = Path(folder).expanduser().absolute() if folder else None
        layer.requested_format, layer.caches_activations = requested, retains
        layer.is_lean = settings.get(keys.EXPERT_OPTIMIZER) == "lean"
        layer.take_over(wrappers[layer.module])
        keep_on_host(layer.slots())
        update_record(layer.module, expert_layer=layer)
    keep_on_host(host_tables(model).values())
    activate("torch.grad_scaler")
    activate("torch.clipping")
    threads = take_cores()
    # For the whole process: the optimizer's step runs on the host too, and launchers allow only one thread.
    torch.set_num_threads(settings.get(keys.NUM_THREADS) or threads)
    # With a thread for each device, the order of host and GPU work in a backward pass would depend on timing. Ranks
    # would then disagree on the order of collectives, and two threads could replay one checkpointed layer.
    torch.autograd.set_multithreading_enabled(False)


def require_loaded(model: nn.Module) -> None:
    """Raise if any host parameter is on the meta device."""
    if any(slot.parameter.is_meta for slot in host_slots(model)):
        raise ValueError(
            "The experts are on the meta device. Load their weights, at least on rank 0, before `prepare`."
        )


def _undo_device_map(model: nn.Module) -> None:
    """Remove the hooks of a `device_map` or of offloading. With KT on, `prepare` places the model."""
    if any(marker(module, "_hf_hook") for module in model.modules()):
        ties = find_tied_parameters(model)
        remove_offload_hooks(model.modules())
        retie_parameters(model, ties)
        for module in model.modules():
            vars(module).pop("hf_device_map", None)
            if hasattr(type(module), "tie_weights"):  # `cpu_offload` had parted them already
                module.tie_weights()  # type: ignore[operator]
