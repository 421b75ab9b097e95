"""Lookup tables that a model declares too large for a GPU, such as Qwen4's n-gram embedding. They stay on the host.

The model's own code takes the indices there and the rows back. Each rank holds a whole table.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accelerate_kt.experts.layer import Slot
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.fsdp2.replicas import mark_replica
from accelerate_kt.names import plain_name


def host_tables(model: nn.Module) -> dict[str, Slot]:
    """The parameters that the model lists in Transformers' `_no_placement_params`, by name."""
    declared = {name for module in model.modules() for name in _declared_by(module)}
    return {
        f"{path}.{name}".lstrip("."): Slot(module, name)
        for path, module in (model.named_modules() if declared else ())
        for name, _ in module.named_parameters(recurse=False)
        if any(f".{plain_name(path)}.{name}".endswith(f".{ending}") for ending in declared)
    }


def _declared_by(module: nn.Module) -> list[str]:
    """Only the few models that have such a table have the attribute."""
    return vars(module).get("_no_placement_params") or getattr(type(module), "_no_placement_params", None) or []


def replicate_tables(model: nn.Module, compute_type: torch.dtype | None) -> None:
    """Give every rank the values of rank 0, and average gradients from now on. Collective."""
    for slot in host_tables(model).values():
        table, trains = slot.parameter, slot.parameter.requires_grad
        if table.is_meta:
            torch.utils.swap_tensors(table, nn.Parameter(torch.empty_like(table, device="cpu"), trains))
        dist.broadcast(table.detach(), 0, group=host_ranks().group)
        mark_replica(table)
        table.requires_grad_().register_hook(_averaged)  # it may be unfrozen later
        table.requires_grad_(trains)
        if compute_type is not None:  # as FSDP2 would have cast the table
            slot.module.register_forward_hook(functools.partial(_cast_rows, compute_type))


def _averaged(grad: Tensor) -> Tensor:
    mean = grad / host_ranks().size
    dist.all_reduce(mean, group=host_ranks().group)
    return mean


def _cast_rows(dtype: torch.dtype, module: nn.Module, args: Any, rows: Tensor) -> Tensor:
    return rows.to(dtype)
