"""Gradient clipping over parameters that lie on different devices and meshes."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from accelerate_kt.experts.ranks import HostRanks
from accelerate_kt.experts.shards import local, owner_of
from accelerate_kt.fsdp2.replaced import current


def as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Scripts often clip the list that they made for the optimizer, before `prepare` replaced its parameters."""
    return [current(parameter) for parameter in ([parameters] if isinstance(parameters, Tensor) else parameters)]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(parameter, parameter.grad) for parameter in as_list(parameters) if parameter.grad is not None]


def _counts_here(parameter: Tensor, grad: Tensor, ranks: HostRanks | None) -> bool:
    """Of the ranks that hold the same values, only the first counts them."""
    if isinstance(grad, DTensor):
        position = grad.device_mesh.get_coordinate() or ()
        return all(index == 0 for index, how in zip(position, grad.placements, strict=True) if how.is_replicate())
    return ranks is None or ranks.rank == (owner_of(parameter) or 0)


@torch.no_grad()
def clip_norm(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float, ranks: HostRanks | None
) -> Tensor:
    """Clip by one norm over everything, and return it. Collective if there are ranks."""
    max_norm, norm_type = float(max_norm), float(norm_type)
    if norm_type <= 0:
        raise ValueError(f"With host experts, `norm_type` must be above 0, not {norm_type}.")
    gradients = _gradients(parameters)
    counted = [local(grad) for parameter, grad in gradients if _counts_here(parameter, grad, ranks)]
    norms = [0.0]
    for device in dict.fromkeys(grad.device for grad in counted):  # one wait for each device
        each = [_norm(grad, norm_type) for grad in counted if grad.device == device and grad.numel()]
        norms += torch.stack(each).cpu().tolist() if each else []
    if ranks is not None:
        norms = [norm for theirs in ranks.share(norms) for norm in theirs]
    total = torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), norm_type)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0).item()  # torch's own formula; NaN stays NaN
    if max_norm != math.inf and factor != 1:
        for _, grad in gradients:
            local(grad).mul_(factor)
    return total.float()


def _norm(grad: Tensor, norm_type: float) -> Tensor:
    return torch.linalg.vector_norm(grad, norm_type, dtype=torch.promote_types(grad.dtype, torch.float32)).float()


@torch.no_grad()
def clip_values(parameters: Tensor | Iterable[Tensor], limit: float) -> None:
    for _, grad in _gradients(parameters):
        local(grad).clamp_(-limit, limit)
