"""Refusing an optimizer that would leave part of a model untrained."""

import functools
from typing import Any

from torch import nn
from torch.optim import Optimizer

from accelerate_kt.experts.attach import host_slots
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.fsdp2.optimizer import adapt_optimizer, parameters_of, require_prepared_model
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.patching.names import marker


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
