"""Sharding a model: host experts between the hosts, and the rest under FSDP2."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from accelerate_kt.checkpoint.pretrained import gather_before_saving
from accelerate_kt.config import keys
from accelerate_kt.config.plugin import settings_of
from accelerate_kt.distributed.groups import ExpertParallelGroup, expert_parallel_group
from accelerate_kt.fsdp2.gradient_hooks import keeping_gradient_hooks, pass_hooks_to_gathered
from accelerate_kt.fsdp2.presharded import adopt, sharded_by_transformers
from accelerate_kt.fsdp2.units import is_sharded, root_unit
from accelerate_kt.moe.attach import host_slots, require_loaded
from accelerate_kt.moe.layers.module_list import ModuleListExperts
from accelerate_kt.moe.layers.placement import give_fp32_masters, hidden
from accelerate_kt.moe.materialize import materialize
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.optim.parameters import SHARDED_BY_PREPARE, following_parameters, has_mixed_kinds
from accelerate_kt.patches.torch.clipping import patch_torch_clipping
from accelerate_kt.patches.torch.dtensor import average_direct_reads
from accelerate_kt.patching.checks import marker
from accelerate_kt.utils.overriding import overridden
from accelerate_kt.watchdog.rank import watch_passes


def shard(accelerator: Any, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> nn.Module:
    """Collective. Returns the model to train, with the optimizers pointing at its new parameters."""
    _require_one_precision(accelerator)
    is_new, has_experts = not is_sharded(model), bool(hosted_layers(model))
    splits = is_new and accelerator.state.kt_config is not None
    if splits:
        _require_splittable(accelerator, model, expert_parallel_group())
    if getattr(accelerator.parallelism_config, "cp_enabled", False):
        accelerator._prepare_cp(model)

    settled: dict[str, Any] = {}
    if sharded_by_transformers(model):
        adopt(accelerator, model)
        settled = {"auto_wrap_policy": None, "activation_checkpointing": False}  # 1.14 would not find the layers

    with (
        keeping_gradient_hooks(model, expert_parallel_group()) if splits else nullcontext(),
        following_parameters(model, optimizers),
        overridden(accelerator.state.fsdp_plugin, **settled),
    ):
        if splits:
            materialize(model, expert_parallel_group())
            give_fp32_masters(host_slots(model))  # after the split, so that no rank widens another's experts
        # Not through upstream's `prepare`: before 1.16 it refuses a lone model, and under tensor parallelism it makes
        # every parameter a DTensor, with a class that Transformers no longer has. Our optimizers take both kinds.
        with hidden(host_slots(model)):
            (model,) = accelerator._prepare_fsdp2(model)

    if is_new:
        vars(model)[SHARDED_BY_PREPARE] = True
    if splits:
        _behave_as_under_ddp(model)
        watch_passes(root_unit(model))
    if has_experts:
        _order_exchanges(model)
        gather_before_saving(model)
    if has_experts or has_mixed_kinds(p for p in model.parameters() if p.requires_grad):
        patch_torch_clipping(model)
    return model


def _require_one_precision(accelerator: Any) -> None:
    policy = accelerator.state.fsdp_plugin.mixed_precision_policy
    if accelerator.mixed_precision == "bf16" and getattr(policy, "param_dtype", None) == torch.float16:
        raise ValueError(
            "`mixed_precision` is bf16, but the FSDP plugin's `mixed_precision_policy` is fp16, which would train "
            "without loss scaling. Give both the same type, or leave the policy out."
        )


def _order_exchanges(model: nn.Module) -> None:
    for layer in hosted_layers(model):
        if isinstance(layer, ModuleListExperts):
            itself = {layer.block, *layer.module.modules()}
            for module in layer.block.modules():
                if isinstance(module, FSDPModule) and module not in itself:
                    layer.finish_rounds_before(module)


def _behave_as_under_ddp(model: nn.Module) -> None:
    """KT puts scripts on FSDP2 that were not written for it."""
    root = root_unit(model)
    average_direct_reads(model)
    pass_hooks_to_gathered(root)
    if hasattr(root, "generate"):
        register_fsdp_forward_method(root, "generate")
    # Otherwise ranks that skip different parameters of one size add up each other's gradients.
    if hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)
    # After a forward pass `parameters()` gives some gathered copies, and the real gradients would pile up.
    sharded = nn.ParameterList(model.parameters())
    for module in {model, marker(model, "_orig_mod", model)}:
        vars(module)["zero_grad"] = sharded.zero_grad


def _require_splittable(accelerator: Any, model: nn.Module, ranks: ExpertParallelGroup) -> None:
    with ranks.failing_together():
        if has_split_experts(model):
            raise ValueError(
                "Part of this model has been sharded by an earlier `prepare`. Save it with `save_pretrained`, load "
                "it again, and make your changes to that model."
            )
        _require_scalable(accelerator, model)
        if ranks.rank == 0:
            require_loaded(model)
    _require_same_experts(model, ranks)
    settings = settings_of(accelerator.state.kt_config)
    for key in (keys.EXPERT_WEIGHT_FORMAT, keys.EXPERT_DEVICE):
        ranks.require_same(settings.get(key, key.default), f"`{key.name}`")


def _require_scalable(accelerator: Any, model: nn.Module) -> None:
    # Only its owner would see an overflow in such an expert, so ranks could disagree about skipping a step.
    if accelerator.scaler is not None and any(
        isinstance(la, ModuleListExperts) and la.trains() for la in hosted_layers(model)
    ):
        raise ValueError("A list of experts cannot train on several ranks with fp16 loss scaling. Use bf16.")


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
