"""What `prepare` refuses in a job or a model. The checks on optimizers are in `optim/guards.py`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from accelerate import Accelerator
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn

from accelerate_kt.config import keys
from accelerate_kt.config.plugin import settings_of
from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.kt_kernel.wrappers import allowing_device_map, is_moe
from accelerate_kt.moe.attach import require_loaded
from accelerate_kt.moe.calibration import require_device
from accelerate_kt.moe.layers.find import no_experts_error
from accelerate_kt.moe.layers.module_list import ModuleListExperts
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.moe.summary import describe
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.utils.record import record_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def require_supported_setup(accelerator: Accelerator, models: Sequence[nn.Module]) -> None:
    """Refuse a distributed type, or a release of another library, with which KT cannot run."""
    accelerator.state.kt_config.validate_distributed_setup(
        accelerator.distributed_type, is_fsdp2=accelerator.is_fsdp2, num_processes=accelerator.num_processes
    )
    require(Feature.HOST_EXPERTS)
    if any(type(module).__module__.startswith("peft.") for model in models for module in model.modules()):
        require(Feature.LORA)


def require_engine_can_run(accelerator: Accelerator, settings: keys.Settings) -> None:
    """Refuse the precisions, kinds of parallelism and devices that our engine lacks."""
    if accelerator.fp8_enabled:
        raise ValueError("Host experts cannot be combined with fp8 mixed precision. Use bf16.")
    for size, technique in (("tp_size", "tensor"), ("sp_size", "sequence")):
        if getattr(accelerator.parallelism_config, size, 1) > 1:
            raise ValueError(f"Host experts cannot be combined with {technique} parallelism. Set `{size}` to 1.")
    require_device(settings, accelerator.device)
    if not offloads_dense(accelerator, settings):
        return
    if not accelerator.is_fsdp2:
        raise ValueError(
            "`kt_offload_dense` needs FSDP2, but this process was set up without it before the setting was known. Pass "
            "`--kt_offload_dense` to the launcher, or create the `Accelerator` with your plugin before anything else."
        )
    if accelerator.state.fsdp_plugin.reshard_after_forward is not True:
        raise ValueError(
            "With `reshard_after_forward` off, FSDP2 keeps every layer on the GPU, which undoes `kt_offload_dense`. "
            "Leave one of the two out."
        )


def require_lean_can_run(accelerator: Accelerator, model: nn.Module) -> None:
    """Refuse the lean optimizer under loss scaling, which torch does not apply to bf16 gradients."""
    if accelerator.scaler is not None and describe(model).expert_optimizer == "lean":
        raise ValueError("`kt_expert_optimizer` is lean, which trains in bf16, but this job is in fp16. Use bf16.")


def offloads_dense(accelerator: Accelerator, settings: keys.Settings) -> bool:
    """Whether `kt_offload_dense` is set, and there is a device to offload from."""
    return bool(settings.get(keys.OFFLOAD_DENSE)) and accelerator.device.type != "cpu"


def require_experts(accelerator: Accelerator, models: Sequence[nn.Module], settings: keys.Settings) -> None:
    """Refuse a dense model, unless it accompanies a MoE in this call or an earlier one."""
    if record_of(accelerator).get("has_met_experts") or any(map(is_moe, models)):
        return
    for model in models:
        if next(model.parameters(), None) is not None:
            raise no_experts_error(model, settings.get(keys.EXPERT_MODULES))


def require_no_device_map(accelerator: Accelerator, model: nn.Module) -> None:
    """Refuse to shard a model that is spread over devices, unless that check has been switched off."""
    with allowing_device_map(accelerator, model):
        if accelerator.verify_device_map(model) and not parse_flag_from_env("ACCELERATE_BYPASS_DEVICE_MAP"):
            raise ValueError("FSDP2 cannot shard a model with a `device_map`. Load it with `device_map=None`.")


def require_one_precision(accelerator: Accelerator) -> None:
    """Refuse an fp16 FSDP policy in a bf16 job, which has no loss scaling."""
    policy = accelerator.state.fsdp_plugin.mixed_precision_policy
    if accelerator.mixed_precision == "bf16" and getattr(policy, "param_dtype", None) == torch.float16:
        raise ValueError(
            "`mixed_precision` is bf16, but the FSDP plugin's `mixed_precision_policy` is fp16, which would train "
            "without loss scaling. Give both the same type, or leave the policy out."
        )


def require_splittable(accelerator: Accelerator, model: nn.Module, ranks: ExpertParallelGroup) -> None:
    """Refuse a model whose experts cannot be split between the ranks. Every rank must call it."""
    with ranks.failing_together():
        if has_split_experts(model):
            raise ValueError(
                "Part of this model has been sharded by an earlier `prepare`. Save it with `save_pretrained`, load "
                "it again, and make your changes to that model."
            )
        # Only its owner would see an overflow in such an expert, so ranks could disagree about skipping a step.
        if accelerator.scaler is not None and any(
            isinstance(layer, ModuleListExperts) and layer.trains() for layer in hosted_layers(model)
        ):
            raise ValueError("A list of experts cannot train on several ranks with fp16 loss scaling. Use bf16.")
        if ranks.rank == 0:
            require_loaded(model)
    _require_same_experts(model, ranks)
    settings = settings_of(accelerator.state.kt_config)
    for key in (
        keys.EXPERT_WEIGHT_FORMAT,
        keys.EXPERT_DEVICE,
        keys.EXPERT_OPTIMIZER,
        keys.TRAINABLE_EXPERTS,
        keys.NUM_GPU_EXPERTS,
    ):
        ranks.require_same(settings.get(key, key.default), f"`{key.name}`")


def _require_same_experts(model: nn.Module, ranks: ExpertParallelGroup) -> None:
    own = [
        f"`{layer.name}` with {slot.parameter.dtype} {tuple(slot.parameter.shape)}, "
        f"requires_grad={slot.parameter.requires_grad}"
        for layer in hosted_layers(model)
        for slot in layer.slots()
    ]
    first, *others = ranks.all_gather([*own, "no more experts"])
    for rank, other in enumerate(others, 1):
        for expected, found in zip(first, other, strict=False):
            if expected != found:
                raise ValueError(f"Rank 0 has {expected}, but rank {rank} has {found}. Build one model on every rank.")


def guard_router_loss(model: nn.Module) -> None:
    """Make a MoE refuse a forward pass whose load-balancing loss cannot reach the routers. Safe to repeat."""
    if hosted_layers(model) and _require_router_gradient not in model._forward_hooks.values():
        model.register_forward_hook(_require_router_gradient, with_kwargs=True)


def _require_router_gradient(model: "PreTrainedModel", args: object, kwargs: dict[str, object], output: object) -> None:
    loss = output.get("aux_loss") if isinstance(output, Mapping) else None
    is_cut_off = isinstance(loss, Tensor) and not loss.requires_grad and torch.is_grad_enabled() and model.training
    if not (is_cut_off and getattr(model, "is_gradient_checkpointing", False)):
        return
    # A caller that asks for the logits, as TRL does, has a coefficient of its own.
    if kwargs.get("output_router_logits") or getattr(model.config.get_text_config(), "router_aux_loss_coef", None) != 0:
        raise ValueError(
            "Reentrant gradient checkpointing cuts the router's balancing loss off from the model, so that it would "
            "train nothing. Pass `gradient_checkpointing_kwargs={'use_reentrant': False}`, which is the default. To "
            "train without that loss in TRL, set `router_aux_loss_coef=0.0`."
        )
