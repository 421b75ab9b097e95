"""Rank-local parameters: each rank has its own values, which are neither sharded, moved, copied nor averaged."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.kt_kernel.wrappers import kernel_tensors
from accelerate_kt.utils.module_names import checked_names, parameters_by_name

_MARK, _REGISTERED = "_kt_rank_local", "_kt_rank_local_parameters"


def is_rank_local(tensor: object) -> bool:
    return getattr(tensor, _MARK, False)


def has_rank_local(model: nn.Module) -> bool:
    return any(map(is_rank_local, (*model.parameters(), *model.buffers())))


def mark_rank_local(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        setattr(tensor, _MARK, True)


def register_fsdp2_rank_local_parameters(self: Any, model: nn.Module, parameter_names: Iterable[str]) -> None:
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
    vars(model)[_REGISTERED] = {name: known[name] for name in names}


def find_rank_local(model: nn.Module) -> list[Tensor]:
    """Those that were registered, and the experts of a model that kt-kernel has wrapped."""
    present, found = set(model.parameters()), []
    for module in model.modules():
        for name, parameter in vars(module).get(_REGISTERED, {}).items():
            if parameter not in present:
                raise RuntimeError(
                    f"The rank-local `{name}` was replaced after it was registered. Register it again before `prepare`."
                )
            found.append(parameter)
    return [*found, *kernel_tensors(model)]
