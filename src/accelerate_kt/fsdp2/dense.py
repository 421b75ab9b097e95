"""Putting a model under FSDP2, around upstream's `fsdp2_prepare_model`. Host experts are hidden by now."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.broadcast_init import broadcasting_from_rank_0, is_plain
from accelerate_kt.fsdp2.cpu import cpu_mesh
from accelerate_kt.fsdp2.plan import Unit, plan_for, require_applicable, units_of
from accelerate_kt.fsdp2.presharded import adopt, sharded_by_transformers
from accelerate_kt.fsdp2.quantized import quantized_weights
from accelerate_kt.fsdp2.replicas import GradientAverage, run_under_autocast
from accelerate_kt.fsdp2.settings import find_ignored, ignored_entries
from accelerate_kt.fsdp2.units import is_sharded, root_unit
from accelerate_kt.kt_kernel.rank_local import find_rank_local, is_rank_local, mark_rank_local
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.layers.placement import hidden
from accelerate_kt.patching.upstream import parts_tied_embeddings
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.overriding import overridden, shadowed


def shard_dense(upstream: Callable[[Any, nn.Module], nn.Module], accelerator: Any, model: nn.Module) -> nn.Module:
    """Collective."""
    if sharded_by_transformers(model):
        return adopt(accelerator, model)
    if is_sharded(model):
        return model
    with Ranks().failing_together():
        ignored = find_ignored(ignored_entries(accelerator.state.fsdp_plugin), model)
        require_applicable(accelerator.state.fsdp_plugin, model)
        mark_rank_local(find_rank_local(model))
    with quantized_weights(accelerator, model) as unshardable:
        return _shard(upstream, accelerator, model, ignored, unshardable)


def _shard(
    upstream: Callable[[Any, nn.Module], nn.Module],
    accelerator: Any,
    model: nn.Module,
    ignored: Collection[nn.Module],
    unshardable: set[nn.Parameter],
) -> nn.Module:
    plugin = accelerator.state.fsdp_plugin
    # Slots, since a parameter can be replaced below. A tied one stays whole under each of its names.
    whole = _slots_of(
        model, unshardable | {p for module in ignored for p in module.parameters() if not is_rank_local(p)}
    )
    has_masters = accelerator.mixed_precision != "no"
    # Under tensor parallelism ranks are meant to differ.
    is_split = any(isinstance(p, DTensor) for p in model.parameters()) or _uses_tensor_parallelism(accelerator)
    has_subclasses = not all(is_plain(p) or isinstance(p, DTensor) or is_rank_local(p) for p in model.parameters())
    # What we do not send, upstream loads from rank 0 if it is asked to.
    upstream_loads = plugin.cpu_ram_efficient_loading and (is_split or has_subclasses)
    overrides = {"ignored_modules": None, "cpu_ram_efficient_loading": upstream_loads}
    if upstream_loads and plugin.fsdp_plan:
        raise ValueError(
            "`fsdp_plan` cannot be combined with `cpu_ram_efficient_loading` under tensor parallelism, or for weights "
            "of a tensor subclass, such as torchao's. Switch that loading off, or use `auto_wrap_policy`."
        )

    with nullcontext() if is_split else broadcasting_from_rank_0(accelerator, model, ignored, has_masters):
        rank_local = set(_slots_of(model, set(filter(is_rank_local, model.parameters()))))
        _move(whole, accelerator.device)
        with hidden(rank_local):
            if has_masters:
                _upcast_trainable(model)
            # Hidden, not `ignored_params`: upstream moves, replaces and overwrites those.
            with hidden(set(whole) - rank_local), overridden(plugin, **overrides), cpu_mesh(accelerator):
                model = _shard_in_units(upstream, accelerator, model)

    if replicas := [p for p in dict.fromkeys(slot.parameter for slot in whole) if not is_rank_local(p)]:
        GradientAverage(model, replicas, syncing=root_unit(model))
    dtype = getattr(plugin.mixed_precision_policy, "param_dtype", None)
    if dtype in (torch.bfloat16, torch.float16) and any(slot.parameter.dtype != dtype for slot in whole):
        run_under_autocast(model, accelerator.device, dtype)
    return model


def _shard_in_units(upstream: Callable[[Any, nn.Module], nn.Module], accelerator: Any, model: nn.Module) -> nn.Module:
    plugin = accelerator.state.fsdp_plugin
    plan = plan_for(plugin, model)
    if plugin.cpu_ram_efficient_loading:  # which only upstream's own sharding does
        plan = None
    if plan and (units := units_of(plan, model)):
        return _shard_by_plan(accelerator, model, units)
    if plugin.auto_wrap_policy is None and not plugin._chose_no_wrap and accelerator.num_processes > 1:
        announce(
            f"{type(model).__name__} has no FSDP plan for its layers and no wrap policy was given, so each rank "
            "gathers them all at once. Set `fsdp_plan` or `auto_wrap_policy`; NO_WRAP says that this is meant."
        )
    with _keeping_ties(model):
        return upstream(accelerator, model)


def _keeping_ties(model: nn.Module) -> AbstractContextManager[None]:
    """Upstream misses a tie under `modules_to_save`, and parts embedding and head. Unseen, the root gets both."""
    getters = ("get_input_embeddings", "get_output_embeddings")
    embedding, head = (getattr(model, getter, lambda: None)() for getter in getters)
    if embedding is None or head is None or set(embedding.parameters()).isdisjoint(head.parameters()):
        return nullcontext()
    if getattr(embedding, "weight", None) is getattr(head, "weight", head) and not parts_tied_embeddings():
        return nullcontext()
    return shadowed(model, **dict.fromkeys(getters, lambda: None))


def _shard_by_plan(accelerator: Any, model: nn.Module, units: list[Unit]) -> nn.Module:
    plugin, mesh = accelerator.state.fsdp_plugin, accelerator.torch_device_mesh
    options = {
        "mesh": None if mesh is None else mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)],
        "mp_policy": plugin.mixed_precision_policy or MixedPrecisionPolicy(),
        "offload_policy": plugin.cpu_offload,
    }
    for modules, keeps in units:
        if modules := [module for module in modules if not is_sharded(module)]:
            fully_shard(modules, reshard_after_forward=plugin.reshard_after_forward and not keeps, **options)
    fully_shard(model, **options)
    return model


def _slots_of(model: nn.Module, parameters: Collection[nn.Parameter]) -> list[Slot]:
    return [
        Slot(module, name)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None and parameter in parameters
    ]


def _upcast_trainable(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.is_floating_point() and not isinstance(parameter, DTensor):
            parameter.data = parameter.data.float()


def _move(slots: Collection[Slot], device: torch.device) -> None:
    for parameter in {slot.parameter for slot in slots if not slot.parameter.is_meta}:
        parameter.data = parameter.to(device)


def _uses_tensor_parallelism(accelerator: Any) -> bool:
    return getattr(accelerator.parallelism_config, "tp_size", 1) > 1
