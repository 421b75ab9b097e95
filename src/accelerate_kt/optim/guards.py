"""Checks that an optimizer really trains the model: its current parameters, all of them, with averaged gradients."""

import functools
from collections.abc import Sequence

from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accelerate_kt.fsdp2.replicas import is_replica
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.kt_kernel.rank_local import expects_rank_local, is_rank_local
from accelerate_kt.moe.attach import host_slots
from accelerate_kt.moe.layers.lean import is_lean
from accelerate_kt.moe.parallel.sharding import owner_of
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.optim.lean import allow_lean_steps
from accelerate_kt.optim.mixed_meshes import allow_mixed_meshes
from accelerate_kt.optim.parameters import drop_state_of_frozen_experts, parameters_of, require_current
from accelerate_kt.optim.plain_steps import allow_plain_steps
from accelerate_kt.patching.checks import marker
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.record import record_of


class _OutsideTensorError(KeyError, ValueError):
    """An optimizer holds tensors that are not the model's. Callers catch it as either type."""

    __str__ = ValueError.__str__


def require_matching_models(
    optimizers: Sequence[Optimizer], models: Sequence[nn.Module], prepared: Sequence[nn.Module]
) -> None:
    """Check the optimizers of one FSDP2 `prepare` call against its `models`, and those `prepared` before."""
    if not optimizers:
        return
    for model in (*models, *prepared):
        reshard(model)
    for optimizer in optimizers:
        if models:
            _require_only_model_parameters(optimizer, [*models, *prepared])
        else:
            _require_prepared_model(optimizer, prepared)


def _require_only_model_parameters(optimizer: Optimizer, models: Sequence[nn.Module]) -> None:
    require_current(optimizer)
    if outside := _outside_tensors(optimizer, models):
        raise _OutsideTensorError(
            f"The optimizer holds {len(outside)} tensors that are not parameters of the model, so their gradients "
            "would not be averaged over ranks. Register them on the model, or, if each rank is to train its own, "
            "call `prepare(model)` first and `prepare(optimizer)` after it."
        )


def _require_prepared_model(optimizer: Optimizer, models: Sequence[nn.Module]) -> None:
    """Check an optimizer that is prepared after its model. It may hold other tensors too, which are rank-local."""
    if not models:
        raise ValueError("Under FSDP2 the model comes first. Pass it to `prepare` with the optimizer, or before it.")
    require_current(optimizer)
    outside = _outside_tensors(optimizer, models)
    if outside and len(outside) == len(parameters_of(optimizer)):
        raise ValueError("This optimizer shares no parameter with a prepared model. Build it from the model's.")
    if outside and not any(map(expects_rank_local, models)):
        announce(
            f"The optimizer holds {len(outside)} tensors that are not parameters of a prepared model. Each rank "
            "trains its own, and their gradients are not averaged. Register them on the model if they should be."
        )


def _outside_tensors(optimizer: Optimizer, models: Sequence[nn.Module]) -> list[Tensor]:
    known = {parameter for model in models for parameter in model.parameters()}
    return [parameter for parameter in parameters_of(optimizer) if parameter not in known]


def guard_optimizer(accelerator: Accelerator, optimizer: Optimizer) -> None:
    """Check an optimizer in `prepare_optimizer`, and let it step over parameters on several meshes."""
    if marker(optimizer, "_is_accelerate_prepared"):
        return
    inner = getattr(optimizer, "optimizer", optimizer)
    if accelerator.is_fsdp2:
        require_current(optimizer)
        for model in accelerator._models:
            reshard(model)
            _require_averaged_gradients(optimizer, model)
        allow_mixed_meshes(inner, accelerator.scaler)
    if accelerator.state.kt_config is None:
        return
    if accelerator.is_fsdp2 and not accelerator._models:
        _require_prepared_model(optimizer, ())
    drop_state_of_frozen_experts(inner, accelerator._models)
    allow_lean_steps(inner)
    if any(map(has_split_experts, accelerator._models)):
        allow_plain_steps(inner)

    @functools.cache
    def check_first_step() -> list[nn.Parameter]:
        """Return the experts that lack fp32 masters. Only by now have all optimizers been prepared."""
        _require_all_optimized(accelerator, optimizer)
        on_host = [slot.parameter for model in accelerator._models for slot in host_slots(model)]
        return [p for p in on_host if p.itemsize < 4 and not is_lean(p) and accelerator.mixed_precision != "no"]

    def check_step(*_: object) -> None:
        if any(parameter.grad is not None for parameter in check_first_step()):
            raise ValueError(
                "Experts that were frozen at `prepare` now train in 16 bits, where most updates are rounded away. "
                "Unfreeze them before `prepare`, which gives them fp32 masters, or load the model in fp32."
            )

    inner.register_step_pre_hook(check_step)


def _require_averaged_gradients(optimizer: Optimizer, model: nn.Module) -> None:
    # In a model that its user sharded, plain parameters are the user's to average.
    if not any(record_of(module).get("is_sharded_by_prepare") for module in model.modules()):
        return
    optimized = set(parameters_of(optimizer))
    for name, p in model.named_parameters():
        is_placed = isinstance(p, DTensor) or owner_of(p) is not None or is_replica(p) or is_rank_local(p)
        if p.requires_grad and p in optimized and not is_placed:
            raise ValueError(
                f"`{name}` was added after the model was sharded, so its gradients would not be averaged over ranks. "
                "Add it to the model before the first `prepare`."
            )


def _require_all_optimized(accelerator: Accelerator, optimizer: Optimizer) -> None:
    own = set(parameters_of(optimizer))
    optimized = own.union(*map(parameters_of, accelerator._optimizers))
    for model in accelerator._models:
        if hosted_layers(model) and not own.isdisjoint(model.parameters()):
            reshard(model)
            for layer in hosted_layers(model):
                layer.freeze_unchosen()
            if missed := [name for name, p in model.named_parameters() if p.requires_grad and p not in optimized]:
                raise ValueError(
                    f"{len(missed)} parameters have `requires_grad` but are in no prepared optimizer, so they would "
                    f"never train: `{missed[0]}` is the first. Add them, or freeze them with `requires_grad_(False)`."
                )
