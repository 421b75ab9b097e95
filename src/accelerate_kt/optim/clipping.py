"""Gradient clipping over parameters that lie on different devices and meshes."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.kt_kernel.rank_local import is_rank_local
from accelerate_kt.moe.parallel.sharding import local, owner_of
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.optim.parameters import current, has_mixed_kinds

SUMMED_AT_ONCE = 2**14  # values. On a CPU, torch's fp32 sum of 400M squares is 7% low.


def clip_for(
    accelerator: Any, upstream: Callable[..., Any], parameters: Any, max_norm: float, norm_type: float, extras: Any
) -> Any:
    """`Accelerator.clip_grad_norm_`."""
    ranks = Ranks() if accelerator.is_fsdp2 else None
    if extras is not None:
        if ranks is None and accelerator.distributed_type != "NO":
            raise RuntimeError("`rank_local_parameters` needs one plain process or FSDP2. Leave it out, or use FSDP2.")
        with Ranks().failing_together(alike=True) if ranks else nullcontext():
            parameters = as_list(parameters)
            extras = _checked_extras(accelerator, parameters, max_norm, norm_type, extras)
    else:
        parameters = as_list(parameters)
        is_mixed = has_mixed_kinds(p for p in parameters if p.requires_grad) and float(norm_type) > 0
        if not (is_mixed or any(map(hosted_layers, accelerator._models))):
            return upstream(parameters, max_norm, norm_type)
    accelerator.unscale_gradients()
    return clip_norm(parameters, max_norm, norm_type, ranks, extras or ()).to(accelerator.device)


def _checked_extras(
    accelerator: Any, parameters: list[Tensor], max_norm: float, norm_type: float, extras: Any
) -> list[Tensor]:
    extras = [extras] if isinstance(extras, Tensor) else list(extras)
    if float(norm_type) != 2:
        raise ValueError(f"With `rank_local_parameters`, `norm_type` must be 2, not {norm_type}.")
    if wrong := [extra for extra in extras if not isinstance(extra, Tensor) or isinstance(extra, DTensor)]:
        raise TypeError(f"`rank_local_parameters` must hold plain tensors, not a {type(wrong[0]).__name__}.")
    if len(set(extras)) < len(extras):
        raise ValueError("`rank_local_parameters` has a duplicate. Give each tensor once.")
    if not set(extras).isdisjoint(parameters):
        raise ValueError("`rank_local_parameters` overlaps with `parameters`. Give each tensor once.")
    if accelerator.is_fsdp2:
        if not float(max_norm) >= 0:
            raise ValueError(f"`max_norm` must be 0 or more, not {max_norm}.")
        if not any([*map(id, parameters)] == [*map(id, model.parameters())] for model in accelerator._models):
            raise ValueError("With `rank_local_parameters`, pass `model.parameters()` of one prepared model, whole.")
    return extras


def as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Scripts often clip the list that they made for the optimizer, before `prepare` replaced its parameters."""
    return [current(parameter) for parameter in ([parameters] if isinstance(parameters, Tensor) else parameters)]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(parameter, parameter.grad) for parameter in as_list(parameters) if parameter.grad is not None]


@functools.lru_cache(maxsize=16)
def _includes_rank_0(mesh: DeviceMesh) -> bool:
    return 0 in mesh.mesh


def _counts_here(parameter: Tensor, grad: Tensor, ranks: Ranks | None) -> bool:
    """Of the ranks that hold the same values, only the first counts them."""
    if isinstance(grad, DTensor):
        position = zip(grad.device_mesh.get_coordinate() or (), grad.placements, strict=True)
        # Under tensor parallelism, a mesh over data-parallel ranks has a twin for each other tensor-parallel rank.
        return _includes_rank_0(grad.device_mesh) and all(index == 0 for index, how in position if how.is_replicate())
    return ranks is None or is_rank_local(parameter) or ranks.rank == (owner_of(parameter) or 0)


def _summed(grad: Tensor) -> Tensor:
    if isinstance(grad, DTensor) and any(how.is_partial() for how in grad.placements):
        return grad.redistribute(placements=[Replicate() if how.is_partial() else how for how in grad.placements])
    return grad


@torch.no_grad()
def clip_norm(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float,
    ranks: Ranks | None,
    extras: Iterable[Tensor] = (),
) -> Tensor:
    """Clip by one norm over everything, with each rank's own `extras`, and return it. Collective if there are ranks."""
    parameters, extras = as_list(parameters), as_list(extras)
    total = total_norm(_gradients(parameters), norm_type, ranks, [grad for _, grad in _gradients(extras)])
    scale_to_norm([*parameters, *extras], max_norm, total)
    return total.float()


@torch.no_grad()
def total_norm(
    tensors: Iterable[tuple[Tensor, Tensor]], norm_type: float, ranks: Ranks | None, own: Iterable[Tensor] = ()
) -> Tensor:
    """One norm, in fp64 on the host. Each tensor comes after the parameter that is spread over ranks as it is."""
    if (norm_type := float(norm_type)) <= 0:
        raise ValueError(f"Over parameters of different kinds, `norm_type` must be above 0, not {norm_type}.")
    summed = [(parameter, _summed(grad)) for parameter, grad in tensors]
    counted = [*(local(grad) for parameter, grad in summed if _counts_here(parameter, grad, ranks)), *own]
    norms = [0.0]
    for device in dict.fromkeys(grad.device for grad in counted):  # one wait for each device
        each = [_norm(grad, norm_type) for grad in counted if grad.device == device and grad.numel()]
        norms += torch.stack(each).cpu().tolist() if each else []
    if ranks is not None:
        norms = [norm for theirs in ranks.all_gather(norms) for norm in theirs]
    return torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), norm_type)


def _norm(values: Tensor, norm_type: float) -> Tensor:
    norm = functools.partial(torch.linalg.vector_norm, ord=norm_type)
    dtype = torch.promote_types(values.dtype, torch.float32)
    if not values.is_cpu or values.numel() <= SUMMED_AT_ONCE:  # a GPU sums in a tree
        return norm(values, dtype=dtype).float()
    flat = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).reshape(-1)  # without a copy
    whole_rows, rest = flat.tensor_split([len(flat) - len(flat) % SUMMED_AT_ONCE])
    parts = [
        norm(rows, dim=1, dtype=dtype) for rows in (whole_rows.view(-1, SUMMED_AT_ONCE), rest[None]) if rows.numel()
    ]
    return norm(torch.cat(parts).double()).float()


@torch.no_grad()
def scale_to_norm(parameters: Tensor | Iterable[Tensor], max_norm: float, total: Tensor) -> None:
    """Scale down gradients whose norm is `total`, if that is above `max_norm`."""
    factor = (float(max_norm) / (total + 1e-6)).clamp(max=1.0).item()  # torch's own formula; NaN stays NaN
    if float(max_norm) != math.inf and factor != 1:
        for _, grad in _gradients(parameters):
            local(grad).mul_(factor)


@torch.no_grad()
def clip_values(parameters: Tensor | Iterable[Tensor], limit: float) -> None:
    for _, grad in _gradients(parameters):
        local(grad).clamp_(-limit, limit)
