"""Rank-local parameters: each rank has its own values, which are neither sharded, moved, copied nor averaged."""

from collections import Counter
from collections.abc import Iterable

from accelerate import Accelerator
from torch import Tensor, nn

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.kt_kernel.wrappers import kernel_tensors, kernel_wrappers
from accelerate_kt.utils.module_names import checked_names, parameters_by_name
from accelerate_kt.utils.record import record_of, update_record


def register_fsdp2_rank_local_parameters(self: Accelerator, model: nn.Module, parameter_names: Iterable[str]) -> None:
    """Keep these parameters of `model` out of FSDP2, with each rank's own values. A later call replaces an earlier one.

    Call it before `prepare`, on every rank, with the same names in the same order.
    """
    ranks = Ranks()
    with ranks.failing_together(alike=True):
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a torch.nn.Module, not {type(model).__name__}.")
        names = checked_names(model, parameter_names, "parameter_names")
        if not self.is_fsdp2:
            raise ValueError("Rank-local parameters need FSDP2. Launch with `--use_fsdp --fsdp_version 2`.")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"`parameter_names` has the duplicate `{repeated[0]}`. Give each name once.")
        known = parameters_by_name(model)
        if late := [name for name in names if hasattr(known[name], "device_mesh")]:
            raise ValueError(f"`{late[0]}` is already sharded. Register rank-local parameters before `prepare`.")
    ranks.require_same(names, "`parameter_names`")
    update_record(model, rank_local_parameters={name: known[name] for name in names})


def find_rank_local(model: nn.Module) -> list[Tensor]:
    """Return the registered rank-local parameters, and the tensors of the experts that kt-kernel has wrapped."""
    present, found = set(model.parameters()), []
    for module in model.modules():
        for name, parameter in record_of(module).get("rank_local_parameters", {}).items():
            if parameter not in present:
                raise RuntimeError(
                    f"The rank-local `{name}` was replaced after it was registered. Register it again before `prepare`."
                )
            found.append(parameter)
    return [*found, *kernel_tensors(model)]


def mark_rank_local(tensors: Iterable[Tensor]) -> None:
    """Mark tensors, so that sharding, clipping and checkpoints leave each rank its own values."""
    for tensor in tensors:
        update_record(tensor, is_rank_local=True)


def is_rank_local(tensor: object) -> bool:
    """Return whether this is a tensor that has been marked as rank-local."""
    return isinstance(tensor, Tensor) and record_of(tensor).get("is_rank_local", False)


def has_rank_local(model: nn.Module) -> bool:
    """Return whether any of the model's parameters or buffers is rank-local."""
    return any(map(is_rank_local, (*model.parameters(), *model.buffers())))


def expects_rank_local(model: nn.Module) -> bool:
    """Return whether the model's optimizer may hold tensors of each rank's own, such as kt-kernel's LoRA factors."""
    return bool(kernel_wrappers(model)) or has_rank_local(model)


def checked_for_clipping(
    accelerator: Accelerator,
    given: Tensor | Iterable[Tensor],
    parameters: list[Tensor],
    max_norm: float,
    norm_type: float,
) -> list[Tensor]:
    """Validate the `rank_local_parameters` that were `given` to `clip_grad_norm_`, and return them as a list."""
    tensors = [given] if isinstance(given, Tensor) else list(given)
    if float(norm_type) != 2:
        raise ValueError(f"With `rank_local_parameters`, `norm_type` must be 2, not {norm_type}.")
    if wrong := [each for each in tensors if not isinstance(each, Tensor) or hasattr(each, "device_mesh")]:
        raise TypeError(f"`rank_local_parameters` must hold plain tensors, not a {type(wrong[0]).__name__}.")
    if len(set(tensors)) < len(tensors):
        raise ValueError("`rank_local_parameters` has a duplicate. Give each tensor once.")
    if not set(tensors).isdisjoint(parameters):
        raise ValueError("`rank_local_parameters` overlaps with `parameters`. Give each tensor once.")
    if accelerator.is_fsdp2:
        if not float(max_norm) >= 0:
            raise ValueError(f"`max_norm` must be 0 or more, not {max_norm}.")
        if not any([*map(id, parameters)] == [*map(id, model.parameters())] for model in accelerator._models):
            raise ValueError("With `rank_local_parameters`, pass `model.parameters()` of one prepared model, whole.")
    return tensors
