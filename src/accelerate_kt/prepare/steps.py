"""The steps of `Accelerator.prepare`, in order.

With KT on, every model first has its experts attached to the engine. Under FSDP2 `_parallelize` does the rest, and in
one plain process `place_experts` does. What these steps refuse is in `checks.py`.
"""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from torch.optim import Optimizer

from accelerate_kt.checkpoint.pretrained import gather_before_saving
from accelerate_kt.config import keys
from accelerate_kt.config.plugin import settings_of
from accelerate_kt.distributed.groups import Ranks, expert_parallel_group
from accelerate_kt.fsdp2.ddp_compat import behave_as_under_ddp, keeping_gradient_hooks
from accelerate_kt.fsdp2.presharded import adopt, sharded_by_transformers, switch_to_fsdp2
from accelerate_kt.fsdp2.reference_adapter import allow_reference_adapter
from accelerate_kt.fsdp2.replicas import replicate_tables
from accelerate_kt.fsdp2.settings import ignoring_modules
from accelerate_kt.fsdp2.units import is_sharded, root_unit
from accelerate_kt.kt_kernel.wrappers import allowing_device_map, device_placement_for, is_moe, kernel_wrappers
from accelerate_kt.moe.attach import attach, host_slots, require_loaded
from accelerate_kt.moe.calibration import start_streaming
from accelerate_kt.moe.layers.grouped import GroupedExperts
from accelerate_kt.moe.layers.module_list import ModuleListExperts
from accelerate_kt.moe.layers.placement import give_fp32_masters, hidden
from accelerate_kt.moe.layers.usage import Usage
from accelerate_kt.moe.materialize import materialize
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.moe.tables import keep_row_dtype
from accelerate_kt.moe.trainable import choice_in_full, choose_experts, mirror_choice, named_splits
from accelerate_kt.optim.clipping import extend_torch_clipping
from accelerate_kt.optim.guards import require_matching_models
from accelerate_kt.optim.lean import watch_every_optimizer
from accelerate_kt.optim.mixed_meshes import has_mixed_meshes
from accelerate_kt.optim.parameters import drop_state_of_frozen_experts, rebinding_optimizers
from accelerate_kt.patching.checks import marker
from accelerate_kt.patching.patch import Original, activate
from accelerate_kt.prepare import checks
from accelerate_kt.prepare.report import announce_summary
from accelerate_kt.utils.overriding import overridden
from accelerate_kt.utils.record import record_of, update_record
from accelerate_kt.watchdog.rank import start_watchdog, watch_passes


def prepare(
    accelerator: Accelerator, upstream: Original, objects: Sequence[object], device_placement: list[bool] | None
) -> object:
    """Implement `Accelerator.prepare` for a job with KT on, or under FSDP2."""
    uses_kt = accelerator.state.kt_config is not None
    models = [obj for obj in objects if isinstance(obj, nn.Module)]
    if not accelerator.is_fsdp2 and any(map(sharded_by_transformers, models)):
        switch_to_fsdp2(accelerator)
    if uses_kt and models:
        _attach_experts(accelerator, models)
    # Upstream refuses several models. For fp8 it converts a model's layers and its optimizer in one go.
    if not accelerator.is_fsdp2 or len(models) > 1 or (models and accelerator.fp8_enabled):
        return upstream(*objects, device_placement=device_placement)

    # Upstream pairs an optimizer with the new parameters by their addresses, which empty shards and host tensors
    # confuse. So it gets the model alone first, then each optimizer, then the rest: a scheduler needs its optimizer.
    optimizers = [obj for obj in objects if isinstance(obj, Optimizer)]
    if models or optimizers:
        # The expert-parallel group waits for a rank that is still loading, where the default group would time out.
        with (expert_parallel_group() if uses_kt else Ranks()).failing_together():
            require_matching_models(optimizers, models, accelerator._models)
    prepared: dict[int, Any] = {id(model): _prepare_under_fsdp2(accelerator, model, optimizers) for model in models}
    prepared |= {id(optimizer): accelerator.prepare_optimizer(optimizer) for optimizer in optimizers}
    for obj in prepared.values():
        obj._is_accelerate_prepared = True
    results = tuple(prepared[id(obj)] if id(obj) in prepared else upstream(obj) for obj in objects)
    return results if len(results) > 1 else results[0]


def _prepare_under_fsdp2(accelerator: Accelerator, model: nn.Module, optimizers: Sequence[Optimizer]) -> nn.Module:
    if is_sharded(model) and marker(model, "_is_accelerate_prepared"):  # as by an earlier trainer
        if model not in accelerator._models:
            accelerator._models.append(model)
        return model
    checks.require_no_device_map(accelerator, model)
    model = _parallelize(accelerator, model, optimizers)
    announce_summary(accelerator, model)
    return model


def _parallelize(accelerator: Accelerator, model: nn.Module, optimizers: Sequence[Optimizer]) -> nn.Module:
    """Apply context parallelism, expert parallelism and FSDP2 to a model. Every rank must call it.

    Returns the model to train, with the optimizers pointing at its new parameters.
    """
    plugin = accelerator.state.fsdp_plugin
    is_new = not is_sharded(model)  # else its user has sharded it
    applies_kt = is_new and accelerator.state.kt_config is not None
    has_experts = bool(hosted_layers(model))

    # 1. Refuse what would train wrongly, before anything is changed.
    checks.require_one_precision(accelerator)
    if applies_kt:
        checks.require_splittable(accelerator, model, expert_parallel_group())
        _offload_if_asked(accelerator, model)
        with expert_parallel_group().failing_together():
            _choose_what_trains(accelerator, model)
            for optimizer in optimizers:
                drop_state_of_frozen_experts(optimizer, [model])

    # 2. Context parallelism, and the FSDP settings for a model that Transformers sharded while loading it.
    if getattr(accelerator.parallelism_config, "cp_enabled", False):
        accelerator._prepare_cp(model)
    already_applied: dict[str, object] = {}
    if sharded_by_transformers(model):
        adopt(accelerator, model)
        already_applied = {"auto_wrap_policy": None, "activation_checkpointing": False}  # 1.14 would find no layers

    with (
        keeping_gradient_hooks(model, expert_parallel_group()) if applies_kt else nullcontext(),
        rebinding_optimizers(model, optimizers),
    ):
        # 3. Expert parallelism: each rank reads its own experts, and upcasts only those.
        if applies_kt:
            if has_experts:
                keep_row_dtype(model, getattr(plugin.mixed_precision_policy, "param_dtype", None))
            materialize(model, expert_parallel_group())
            _set_training_precision(model)

        # 4. FSDP2 for the rest, in `fsdp2/dense.py`. Not through upstream's `prepare`: before 1.16 it refuses a lone
        # model, and under tensor parallelism it makes every parameter a DTensor, with a class that Transformers no
        # longer has. Our optimizers take both kinds.
        with hidden(host_slots(model)), overridden(plugin, **already_applied):
            (model,) = accelerator._prepare_fsdp2(model)
    if is_new:
        update_record(model, is_sharded_by_prepare=True)

    # 5. Keep the script's own code working on the sharded model.
    if applies_kt:
        behave_as_under_ddp(model)
        watch_passes(root_unit(model))
    if applies_kt and has_experts:
        replicate_tables(model)
        allow_reference_adapter(model, plugin)
    if has_experts or has_mixed_meshes(p for p in model.parameters() if p.requires_grad):
        extend_torch_clipping(model)

    # 6. Make the experts ready to run and to save.
    if has_experts:
        _order_collectives(model)
        gather_before_saving(model)
        _start_engine(accelerator, model)
    return model


def _choose_what_trains(accelerator: Accelerator, model: nn.Module) -> None:
    """Apply `kt_trainable_experts` and `kt_expert_optimizer`, before the experts are read."""
    choose_experts(model, settings_of(accelerator.state.kt_config))
    if choice := choice_in_full(model):
        update_record(accelerator, choice_in_full=choice)
    mirror_choice(model, record_of(accelerator).get("choice_in_full", []))
    checks.require_lean_can_run(accelerator, model)
    for layer in hosted_layers(model):
        layer.make_lean()


def _set_training_precision(model: nn.Module) -> None:
    """Give the host's trainable parameters fp32 masters, except those that the lean optimizer trains."""
    for layer in hosted_layers(model):
        if layer.is_lean:
            layer.make_lean()  # sharding has replaced the parameters
            watch_every_optimizer()
    give_fp32_masters(host_slots(model))


def _offload_if_asked(accelerator: Accelerator, model: nn.Module) -> None:
    """Switch FSDP2's offload on for `kt_offload_dense`, and tell an offloaded model where it computes."""
    plugin, settings = accelerator.state.fsdp_plugin, settings_of(accelerator.state.kt_config)
    if checks.offloads_dense(accelerator, settings) and not isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        plugin.cpu_offload = CPUOffloadPolicy()
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy) and "transformers.modeling_utils" in sys.modules:
        activate("transformers.offload")
        for module in model.modules():
            if hasattr(type(module), "device"):
                update_record(module, compute_device=accelerator.device)


def prepare_reference(accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """Freeze a reference MoE and shard it as the trained one is, outside all checkpoints. Every rank must call it."""
    if is_sharded(model):
        return model
    _attach_experts(accelerator, [model], may_be_dense=True)
    if hosted_layers(model):
        model = _parallelize(accelerator, model.requires_grad_(False), ())
        accelerator._models = [other for other in accelerator._models if other is not model]
    return model


def prepare_model(
    accelerator: Accelerator, upstream: Original, model: nn.Module, device_placement: bool | None, evaluation_mode: bool
) -> nn.Module:
    """Implement `Accelerator.prepare_model`, which never shards under FSDP2, for a job with KT on or under FSDP."""
    if accelerator.is_fsdp2 and sharded_by_transformers(model):
        adopt(accelerator, model)
    if accelerator.state.kt_config is None:
        with nullcontext() if accelerator.is_fsdp2 else ignoring_modules(accelerator.state.fsdp_plugin, model):
            return upstream(model, device_placement, evaluation_mode)

    is_new = not marker(model, "_is_accelerate_prepared")
    place_experts(accelerator, model, evaluation_mode)
    with allowing_device_map(accelerator, model):
        model = upstream(model, device_placement_for(accelerator, model, device_placement), evaluation_mode)
    if is_new and hosted_layers(model):
        if accelerator.is_fsdp2 and not any(slot.parameter.is_meta for slot in host_slots(model)):
            materialize(model, may_train=False)  # a model that is only evaluated need not be sharded
        _start_engine(accelerator, model)
        announce_summary(accelerator, model)
    return model


def place_experts(accelerator: Accelerator, model: nn.Module, evaluation_mode: bool = False) -> None:
    """Pin the experts to the host, so that the model can be moved to the device or have a checkpoint loaded into it."""
    _attach_experts(accelerator, [model])
    if accelerator.is_fsdp2 or not hosted_layers(model):  # `_parallelize` does the rest
        return
    require_loaded(model)
    extend_torch_clipping(model)
    if evaluation_mode:
        mirror_choice(model, record_of(accelerator).get("choice_in_full", []))
    else:
        _choose_what_trains(accelerator, model)
    materialize(model, may_train=not evaluation_mode)
    if not evaluation_mode:
        keep_row_dtype(model)
        _set_training_precision(model)
        if named_splits(model):
            allow_reference_adapter(model, None)


def choose_experts_now(accelerator: Accelerator, model: nn.Module) -> None:
    """Apply `kt_trainable_experts` before a trainer builds its optimizer and its reference model. Collective."""
    if keys.TRAINABLE_EXPERTS in settings_of(accelerator.state.kt_config) and not has_split_experts(model):
        _attach_experts(accelerator, [model])
        with _failing_together(accelerator):
            _choose_what_trains(accelerator, model)


def _attach_experts(accelerator: Accelerator, models: Sequence[nn.Module], may_be_dense: bool = False) -> None:
    """Put the models' experts on the engine, unless kt-kernel runs them or they are split already."""
    checks.require_supported_setup(accelerator, models)
    watchdog = start_watchdog()
    if pending := [model for model in models if not kernel_wrappers(model) and not has_split_experts(model)]:
        with _failing_together(accelerator):
            settings = settings_of(accelerator.state.kt_config)
            checks.require_engine_can_run(accelerator, settings)
            if watchdog is not None:
                watchdog.set_timeout(settings.get(keys.TIMEOUT, keys.TIMEOUT.default))
            for model in pending:
                attach(model, settings)
                for layer in hosted_layers(model):
                    layer.is_prepared = True
                checks.guard_router_loss(model)
            if not may_be_dense:
                checks.require_experts(accelerator, models, settings)
    if any(map(is_moe, models)):
        update_record(accelerator, has_met_experts=True)


def _failing_together(accelerator: Accelerator) -> AbstractContextManager[None]:
    return expert_parallel_group().failing_together() if accelerator.is_fsdp2 else nullcontext()


def _order_collectives(model: nn.Module) -> None:
    """Make `ModuleList` experts finish their all-to-alls before FSDP2 gathers another unit of their block."""
    for layer in hosted_layers(model):
        if isinstance(layer, ModuleListExperts):
            own = {layer.block, *layer.module.modules()}
            for module in layer.block.modules():
                if isinstance(module, FSDPModule) and module not in own:
                    layer.finish_rounds_before(module)


def _start_engine(accelerator: Accelerator, model: nn.Module) -> None:
    """Set up what runs on the GPU, and start counting for `stats`."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
    ranks = expert_parallel_group() if accelerator.is_fsdp2 else Ranks()
    start_streaming(model, settings_of(accelerator.state.kt_config), accelerator.device, dtype, ranks)
    parents = {child: module for module in model.modules() for child in module.children()}
    for layer in hosted_layers(model):
        layer.usage = Usage(layer.num_experts)
        if isinstance(layer, GroupedExperts) and accelerator.device.type != "cpu":
            layer.overlap_shared_expert(parents)
