"""Shards a model's dense part with FSDP2, around upstream's `fsdp2_prepare_model`. Host experts are hidden by now."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.broadcast_init import broadcasting_from_rank_0, is_plain
from accelerate_kt.fsdp2.cpu import cpu_mesh
from accelerate_kt.fsdp2.plan import Unit, plan_for, require_applicable, units_of
from accelerate_kt.fsdp2.presharded import adopt, sharded_by_transformers
from accelerate_kt.fsdp2.quantized import quantized_weights
from accelerate_kt.fsdp2.replicas import average_gradients, run_under_autocast
from accelerate_kt.fsdp2.settings import find_ignored, ignored_entries
from accelerate_kt.fsdp2.units import fully_shard_policies, is_sharded, root_unit
from accelerate_kt.kt_kernel.rank_local import find_rank_local, is_rank_local, mark_rank_local
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.layers.placement import hidden
from accelerate_kt.patches.instances import GET_INPUT_EMBEDDINGS, GET_OUTPUT_EMBEDDINGS
from accelerate_kt.patching.patch import Original
from accelerate_kt.patching.upstream import parts_tied_embeddings
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.overriding import overridden
from accelerate_kt.utils.record import record_of


def shard_dense(upstream: Original, accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """Shard every parameter that is not ignored, rank-local or unshardable. Every rank must call it."""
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
    upstream: Original,
    accelerator: Accelerator,
    model: nn.Module,
    ignored: Collection[nn.Module],
    unshardable: set[nn.Parameter],
) -> nn.Module:
    """Shard from rank 0's weights, and replicate the `ignored` modules and `unshardable` parameters on the device."""
    plugin = accelerator.state.fsdp_plugin
    # Slots, since a parameter can be replaced below. A tied one stays whole under each of its names.
    replicated = _slots_of(
        model, unshardable | {p for module in ignored for p in module.parameters() if not is_rank_local(p)}
    )
    has_masters = accelerator.mixed_precision != "no"
    # Under tensor parallelism ranks are meant to differ.
    tp_size = getattr(accelerator.parallelism_config, "tp_size", 1)
    is_tensor_parallel = tp_size > 1 or any(isinstance(p, DTensor) for p in model.parameters())
    has_subclasses = not all(is_plain(p) or isinstance(p, DTensor) or is_rank_local(p) for p in model.parameters())
    # What we do not send, upstream loads from rank 0 if it is asked to.
    upstream_loads = plugin.cpu_ram_efficient_loading and (is_tensor_parallel or has_subclasses)
    overrides = {"ignored_modules": None, "cpu_ram_efficient_loading": upstream_loads}
    if upstream_loads and plugin.fsdp_plan:
        raise ValueError(
            "`fsdp_plan` cannot be combined with `cpu_ram_efficient_loading` under tensor parallelism, or for weights "
            "of a tensor subclass, such as torchao's. Switch that loading off, or use `auto_wrap_policy`."
        )

    with nullcontext() if is_tensor_parallel else broadcasting_from_rank_0(accelerator, model, ignored, has_masters):
        rank_local = set(_slots_of(model, set(filter(is_rank_local, model.parameters()))))
        _move(replicated, accelerator.device)
        with hidden(rank_local):
            if has_masters:
                _upcast_trainable(model)
            # Hidden, not `ignored_params`: upstream moves, replaces and overwrites those.
            with hidden(set(replicated) - rank_local), overridden(plugin, **overrides), cpu_mesh(accelerator):
                model = _shard_in_units(upstream, accelerator, model)

    if replicas := [p for p in dict.fromkeys(slot.parameter for slot in replicated) if not is_rank_local(p)]:
        average_gradients(model, replicas, root=root_unit(model))
    dtype = getattr(plugin.mixed_precision_policy, "param_dtype", None)
    if dtype in (torch.bfloat16, torch.float16) and any(slot.parameter.dtype != dtype for slot in replicated):
        run_under_autocast(model, accelerator.device, dtype)
    return model


def _shard_in_units(upstream: Original, accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """Apply `fully_shard` by the FSDP plan if there is one, or else by upstream's wrap policy."""
    plugin = accelerator.state.fsdp_plugin
    plan = plan_for(plugin, model)
    if plugin.cpu_ram_efficient_loading:  # which only upstream's own sharding does
        plan = None
    if plan and (units := units_of(plan, model)):
        return _shard_by_plan(accelerator, model, units)
    if (
        plugin.auto_wrap_policy is None
        and not record_of(plugin).get("chose_no_wrap", False)
        and accelerator.num_processes > 1
    ):
        announce(
            f"{type(model).__name__} has no FSDP plan for its layers and no wrap policy was given, so each rank "
            "gathers them all at once. Set `fsdp_plan` or `auto_wrap_policy`; NO_WRAP says that this is meant."
        )
    with _hiding_embeddings(model) if _would_break_tie(model) else nullcontext():
        return upstream(accelerator, model)


def _would_break_tie(model: nn.Module) -> bool:
    """Return whether upstream would put a tied embedding and head in different units, as under `modules_to_save`."""
    getters = ("get_input_embeddings", "get_output_embeddings")
    embedding, head = (getattr(model, getter, lambda: None)() for getter in getters)
    if embedding is None or head is None or set(embedding.parameters()).isdisjoint(head.parameters()):
        return False
    return getattr(embedding, "weight", None) is not getattr(head, "weight", head) or parts_tied_embeddings()


@contextmanager
def _hiding_embeddings(model: nn.Module) -> Iterator[None]:
    """Keep upstream from finding the embedding and the head, which leaves both in the root unit."""
    with GET_INPUT_EMBEDDINGS.during(model, lambda: None), GET_OUTPUT_EMBEDDINGS.during(model, lambda: None):
        yield


def _shard_by_plan(accelerator: Accelerator, model: nn.Module, units: list[Unit]) -> nn.Module:
    plugin, mesh = accelerator.state.fsdp_plugin, accelerator.torch_device_mesh
    options = fully_shard_policies(plugin)
    options["mesh"] = None if mesh is None else mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)]
    for modules, keeps_full_weight in units:
        if modules := [module for module in modules if not is_sharded(module)]:
            fully_shard(
                modules, reshard_after_forward=plugin.reshard_after_forward and not keeps_full_weight, **options
            )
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
