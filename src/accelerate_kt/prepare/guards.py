"""Refusing a set-up that would leave part of a model untrained, or part of its loss without effect."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.moe.attach import host_slots
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.optim.parameters import adapt_optimizer, parameters_of, require_prepared_model
from accelerate_kt.patching.checks import marker


def watch_optimizer(accelerator: Any, optimizer: Optimizer) -> None:
    """Refuse an optimizer that would train the wrong thing. Some faults show only once all have been prepared."""
    if marker(optimizer, "_is_accelerate_prepared"):
        return
    if accelerator.is_fsdp2:
        for model in accelerator._models:
            reshard(model)
        adapt_optimizer(optimizer, accelerator._models, accelerator.scaler)
    if accelerator.state.kt_config is None:
        return
    if accelerator.is_fsdp2 and not accelerator._models:
        require_prepared_model(optimizer, ())

    @functools.cache
    def check_once() -> list[nn.Parameter]:
        _require_all_optimized(accelerator, optimizer)
        on_host = [slot.parameter for model in accelerator._models for slot in host_slots(model)]
        return [p for p in on_host if p.itemsize < 4 and accelerator.mixed_precision != "no"]

    def check(*_: Any) -> None:
        without_masters = check_once()
        if any(parameter.grad is not None for parameter in without_masters):
            raise ValueError(
                "Experts that were frozen at `prepare` now train in 16 bits, where most updates are rounded away. "
                "Unfreeze them before `prepare`, which gives them fp32 masters, or load the model in fp32."
            )

    getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(check)


def watch_router_loss(model: nn.Module) -> None:
    """Refuse a pass whose balancing loss cannot reach the routers. Safe to repeat."""
    if _require_router_gradient not in model._forward_hooks.values():
        model.register_forward_hook(_require_router_gradient, with_kwargs=True)


def _require_router_gradient(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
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


def _require_all_optimized(accelerator: Any, optimizer: Optimizer) -> None:
    own = set(parameters_of(optimizer))
    optimized = own.union(*map(parameters_of, accelerator._optimizers))
    for model in accelerator._models:
        if hosted_layers(model) and not own.isdisjoint(model.parameters()):
            reshard(model)
            if missed := [name for name, p in model.named_parameters() if p.requires_grad and p not in optimized]:
                raise ValueError(
                    f"{len(missed)} parameters have `requires_grad` but are in no prepared optimizer, so they would "
                    f"never train: `{missed[0]}` is the first. Add them, or freeze them with `requires_grad_(False)`."
                )
