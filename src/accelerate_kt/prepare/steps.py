"""What `Accelerator.prepare` does with KT on, or under FSDP2."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env, patch_environment
from torch import nn
from torch.optim import Optimizer

from accelerate_kt.config import keys
from accelerate_kt.config.plugin import settings_of
from accelerate_kt.distributed.cpu_affinity import nodes_spanned
from accelerate_kt.distributed.groups import Ranks, expert_parallel_group
from accelerate_kt.fsdp2.presharded import adopt, sharded_by_transformers, switch_to_fsdp2
from accelerate_kt.fsdp2.reference_adapter import allow_reference_adapter
from accelerate_kt.fsdp2.replicas import replicate_tables
from accelerate_kt.fsdp2.settings import ignoring_modules
from accelerate_kt.fsdp2.units import is_sharded, reshard
from accelerate_kt.kt_kernel.wrappers import bypasses_device_map, kernel_wrappers
from accelerate_kt.moe.attach import attach, host_slots, require_loaded
from accelerate_kt.moe.calibration import require_device, start_streaming
from accelerate_kt.moe.layers.find import no_experts_error
from accelerate_kt.moe.layers.placement import give_fp32_masters
from accelerate_kt.moe.materialize import materialize
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.moe.summary import describe
from accelerate_kt.moe.tables import keep_type_of_rows
from accelerate_kt.moe.weights.states import requested_format
from accelerate_kt.optim.parameters import require_own_parameters, require_prepared_model
from accelerate_kt.patches.torch.clipping import patch_torch_clipping
from accelerate_kt.patching.checks import marker, require
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.prepare.guards import watch_router_loss
from accelerate_kt.prepare.sharding import shard
from accelerate_kt.utils.limits import local_ranks
from accelerate_kt.utils.log import announce
from accelerate_kt.watchdog.rank import start_watchdog


def prepare(accelerator: Any, upstream: Callable[..., Any], objects: Sequence[Any], device_placement: Any) -> Any:
    models = [obj for obj in objects if isinstance(obj, nn.Module)]
    if not accelerator.is_fsdp2 and any(map(sharded_by_transformers, models)):
        switch_to_fsdp2(accelerator)
    if accelerator.state.kt_config is not None:
        _host_experts(accelerator, models)
    # Upstream refuses several models. For fp8 it converts a model's layers and its optimizer in one go.
    if not accelerator.is_fsdp2 or len(models) > 1 or (models and accelerator.fp8_enabled):
        return upstream(*objects, device_placement=device_placement)

    # Upstream pairs an optimizer with the new parameters by their addresses, which empty shards and host tensors
    # confuse. So it gets the model alone first, then each optimizer, then the rest: a scheduler needs its optimizer.
    optimizers = [obj for obj in objects if isinstance(obj, Optimizer)]
    if models or optimizers:
        # The host's group waits for a rank that is still loading, where the job's own would time out.
        with (Ranks() if accelerator.state.kt_config is None else expert_parallel_group()).failing_together():
            _check_optimizers(optimizers, models, accelerator._models)
    prepared: dict[int, Any] = {id(model): _prepare_sharded(accelerator, model, optimizers) for model in models}
    prepared |= {id(optimizer): accelerator.prepare_optimizer(optimizer) for optimizer in optimizers}
    for obj in prepared.values():
        obj._is_accelerate_prepared = True
    results = tuple(prepared[id(obj)] if id(obj) in prepared else upstream(obj) for obj in objects)
    return results if len(results) > 1 else results[0]


def _check_optimizers(optimizers: Sequence[Optimizer], models: list[nn.Module], earlier: list[nn.Module]) -> None:
    for model in (*models, *earlier) if optimizers else ():
        reshard(model)
    for optimizer in optimizers:
        if models:
            require_own_parameters(optimizer, [*models, *earlier])
        else:
            require_prepared_model(optimizer, earlier)


def _prepare_sharded(accelerator: Any, model: nn.Module, optimizers: Sequence[Optimizer]) -> nn.Module:
    if is_sharded(model) and marker(model, "_is_accelerate_prepared"):
        if model not in accelerator._models:
            accelerator._models.append(model)
        return model
    bypasses = parse_flag_from_env("ACCELERATE_BYPASS_DEVICE_MAP") or bypasses_device_map(accelerator, model)
    if accelerator.verify_device_map(model) and not bypasses:
        raise ValueError("FSDP2 cannot shard a model with a `device_map`. Load it with `device_map=None`.")
    model = _shard_and_stream(accelerator, model, optimizers)
    _announce_summary(accelerator, model)
    return model


def _shard_and_stream(accelerator: Any, model: nn.Module, optimizers: Sequence[Optimizer]) -> nn.Module:
    if is_new := bool(hosted_layers(model)) and not is_sharded(model):
        policy = accelerator.state.fsdp_plugin.mixed_precision_policy
        keep_type_of_rows(model, None if policy is None else policy.param_dtype)
    model = shard(accelerator, model, optimizers)
    if is_new:
        replicate_tables(model)
        allow_reference_adapter(model, accelerator.state.fsdp_plugin)
    _start_streaming(accelerator, model)
    return model


def prepare_reference(accelerator: Any, model: nn.Module) -> nn.Module:
    """Freeze and shard a MoE that is only evaluated, as the trained one is. It is in no checkpoint. Collective."""
    if is_sharded(model):
        return model
    with _failing_together(accelerator):
        attach(model, settings_of(accelerator.state.kt_config))
    if not hosted_layers(model):
        return model
    _host_experts(accelerator, [model])
    model = _shard_and_stream(accelerator, model.requires_grad_(False), ())
    accelerator._models = [other for other in accelerator._models if other is not model]
    return model


def prepare_model(
    accelerator: Any, upstream: Callable[..., Any], model: nn.Module, device_placement: Any, evaluation_mode: bool
) -> nn.Module:
    if accelerator.is_fsdp2 and sharded_by_transformers(model):
        adopt(accelerator, model)
    if accelerator.state.kt_config is None:
        with nullcontext() if accelerator.is_fsdp2 else ignoring_modules(accelerator.state.fsdp_plugin, model):
            return upstream(model, device_placement, evaluation_mode)
    is_new = not marker(model, "_is_accelerate_prepared")
    place_experts(accelerator, model, evaluation_mode)
    if kernel_wrappers(model) and accelerator.state.kt_config.skip_device_placement:
        device_placement = False
    bypass = {"ACCELERATE_BYPASS_DEVICE_MAP": "true"} if bypasses_device_map(accelerator, model) else {}
    with patch_environment(**bypass):
        model = upstream(model, device_placement, evaluation_mode)
    if is_new:
        if accelerator.is_fsdp2 and not any(slot.parameter.is_meta for slot in host_slots(model)):
            materialize(model, may_train=False)  # it is not sharded, as a model for evaluation need not be
        _start_streaming(accelerator, model)
        _announce_summary(accelerator, model)
    return model


def place_experts(accelerator: Any, model: nn.Module, evaluation_mode: bool = False) -> None:
    """Make the model safe to move to the accelerator, and to load a checkpoint into."""
    _host_experts(accelerator, [model])
    if not accelerator.is_fsdp2:  # else sharding does the rest
        require_loaded(model)
        if hosted_layers(model):
            patch_torch_clipping(model)
        materialize(model, may_train=not evaluation_mode)
        if not evaluation_mode and hosted_layers(model):
            keep_type_of_rows(model)
            give_fp32_masters(host_slots(model))


def _host_experts(accelerator: Any, models: Sequence[nn.Module]) -> None:
    """Put the models' experts on the engine. A model without any may only accompany one that has them."""
    if not models:
        return
    plugin = accelerator.state.kt_config
    plugin.validate_distributed_setup(
        accelerator.distributed_type, is_fsdp2=accelerator.is_fsdp2, num_processes=accelerator.num_processes
    )
    require(Feature.HOST_EXPERTS)
    if any(type(module).__module__.startswith("peft.") for model in models for module in model.modules()):
        require(Feature.LORA)
    watch = start_watchdog()
    if plain := [model for model in models if not kernel_wrappers(model) and not has_split_experts(model)]:
        with _failing_together(accelerator):
            _require_supported_job(accelerator)
            settings = settings_of(plugin)
            require_device(settings, accelerator.device)
            if watch is not None:
                watch.set_timeout(settings.get(keys.TIMEOUT, keys.TIMEOUT.default))
            for model in plain:
                attach(model, settings)
                for layer in hosted_layers(model):
                    layer.is_prepared = True
                if hosted_layers(model):
                    watch_router_loss(model)
            candidates = [model for model in plain if any(True for _ in model.parameters())]
            if candidates and not _has_met_experts(accelerator, models):
                raise no_experts_error(candidates[0], settings.get(keys.EXPERT_MODULES))
    accelerator._kt_has_met_experts = _has_met_experts(accelerator, models)


def _start_streaming(accelerator: Any, model: nn.Module) -> None:
    if hosted_layers(model):
        precision = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
        ranks = expert_parallel_group() if accelerator.is_fsdp2 else Ranks()
        start_streaming(model, settings_of(accelerator.state.kt_config), accelerator.device, precision, ranks)


def _has_met_experts(accelerator: Any, models: Sequence[nn.Module]) -> bool:
    earlier = getattr(accelerator, "_kt_has_met_experts", False)
    return earlier or any(hosted_layers(model) or kernel_wrappers(model) for model in models)


def _failing_together(accelerator: Any) -> AbstractContextManager[None]:
    return expert_parallel_group().failing_together() if accelerator.is_fsdp2 else nullcontext()


def _require_supported_job(accelerator: Any) -> None:
    if accelerator.fp8_enabled:
        raise ValueError("Host experts cannot be combined with fp8 mixed precision. Use bf16.")
    for size, technique in (("tp_size", "tensor"), ("sp_size", "sequence")):
        if getattr(accelerator.parallelism_config, size, 1) > 1:
            raise ValueError(f"Host experts cannot be combined with {technique} parallelism. Set `{size}` to 1.")


def _announce_summary(accelerator: Any, model: nn.Module) -> None:
    if not hosted_layers(model):
        return
    sharding = f", under FSDP2 on {accelerator.num_processes} ranks" if is_sharded(model) else ""
    announce(
        f"{describe(model)} Threads for each rank: {torch.get_num_threads()}. "
        f"The rest of the model runs on {accelerator.device.type}{sharding}."
    )
    if (nodes := nodes_spanned()) > 1:
        announce(
            f"Each of this machine's {local_ranks()} ranks spans {nodes} NUMA nodes, which slows the experts. "
            f"With a multiple of {nodes} ranks, each is kept on one."
        )
    settings = settings_of(accelerator.state.kt_config)
    if (name := settings.get(keys.EXPERT_WEIGHT_FORMAT)) and requested_format(name) is None:
        announce(f"`kt_expert_weight_format` is {name}, which converts nothing. To narrow experts, use int8 or int4.")
    if unused := [key.name for key in settings if key.reader == "kt-kernel"]:
        lora = " Adapters come from PEFT's LoraConfig." if any("lora" in name for name in unused) else ""
        announce(f"The engine does not use {', '.join(unused)}: only kt-kernel reads them.{lora}")
