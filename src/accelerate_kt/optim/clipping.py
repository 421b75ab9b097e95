"""Gradient clipping over parameters that lie on different devices and meshes."""

import functools
import math
import weakref
from collections.abc import Iterable
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.kt_kernel.rank_local import checked_for_clipping, is_rank_local
from accelerate_kt.moe.parallel.sharding import local, owner_of
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.optim.mixed_meshes import has_mixed_meshes
from accelerate_kt.optim.parameters import current
from accelerate_kt.patching.patch import Original, activate
from accelerate_kt.utils.write_tracking import read_address

_SUMMED_AT_ONCE = 2**14  # values. On a CPU, torch's fp32 sum of 400M squares is 7% low.
_UPCAST_AT_ONCE = 8  # such rows of a 16-bit gradient for each thread, since torch makes an fp32 copy to sum them
_with_owned_experts: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # models with split `ModuleList` experts


def accelerator_clip_grad_norm(
    accelerator: Accelerator,
    upstream: Original,
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float,
    rank_local: Tensor | Iterable[Tensor] | None,
) -> Tensor:
    """Implement `Accelerator.clip_grad_norm_`. Upstream gets the cases that it handles correctly."""
    ranks = Ranks() if accelerator.is_fsdp2 else None
    if rank_local is not None:
        if ranks is None and accelerator.distributed_type != "NO":
            raise RuntimeError("`rank_local_parameters` needs one plain process or FSDP2. Leave it out, or use FSDP2.")
        with ranks.failing_together(alike=True) if ranks else nullcontext():
            parameters = as_list(parameters)
            rank_local = checked_for_clipping(accelerator, rank_local, parameters, max_norm, norm_type)
    else:
        parameters, rank_local = as_list(parameters), ()
        is_mixed = has_mixed_meshes(p for p in parameters if p.requires_grad) and float(norm_type) > 0
        if not (is_mixed or any(map(hosted_layers, accelerator._models))):
            return upstream(parameters, max_norm, norm_type)
    accelerator.unscale_gradients()
    return clip_norm(parameters, max_norm, norm_type, ranks, rank_local).to(accelerator.device)


@torch.no_grad()
def clip_norm(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float,
    ranks: Ranks | None,
    rank_local: Iterable[Tensor] = (),
) -> Tensor:
    """Clip gradients by one norm over all ranks' `parameters` and `rank_local` tensors, and return that norm.

    With `ranks`, every rank must call it.
    """
    parameters, rank_local = as_list(parameters), as_list(rank_local)
    total = total_norm(_gradients(parameters), norm_type, ranks, [grad for _, grad in _gradients(rank_local)])
    scale_to_norm([*parameters, *rank_local], max_norm, total)
    return total.float()


@torch.no_grad()
def total_norm(
    tensors: Iterable[tuple[Tensor, Tensor]], norm_type: float, ranks: Ranks | None, rank_local: Iterable[Tensor] = ()
) -> Tensor:
    """Return one norm over all ranks' tensors, as an fp64 scalar on the host.

    `tensors` holds (parameter, tensor) pairs, in which the parameter tells how the tensor is spread over ranks.
    """
    if (norm_type := float(norm_type)) <= 0:
        raise ValueError(f"Over parameters of different kinds, `norm_type` must be above 0, not {norm_type}.")
    reduced = [(parameter, _all_reduced(grad)) for parameter, grad in tensors]
    counted = [*(local(grad) for parameter, grad in reduced if _is_counted_here(parameter, grad, ranks)), *rank_local]
    norms = [0.0]
    for device in dict.fromkeys(grad.device for grad in counted):  # one wait for each device
        each = [_norm(grad, norm_type) for grad in counted if grad.device == device and grad.numel()]
        norms += torch.stack(each).cpu().tolist() if each else []
    if ranks is not None:
        norms = [norm for theirs in ranks.all_gather(norms) for norm in theirs]
    return torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), norm_type)


@torch.no_grad()
def scale_to_norm(parameters: Tensor | Iterable[Tensor], max_norm: float, total: Tensor) -> None:
    """Scale down gradients whose norm is `total`, if that is above `max_norm`."""
    factor = (float(max_norm) / (total + 1e-6)).clamp(max=1.0).item()  # torch's own formula; NaN stays NaN
    if float(max_norm) != math.inf and factor != 1:
        for _, grad in _gradients(parameters):
            local(grad).mul_(factor)


@torch.no_grad()
def clip_values(parameters: Tensor | Iterable[Tensor], limit: float) -> None:
    """Clamp this rank's part of each gradient to [-limit, limit]."""
    for _, grad in _gradients(parameters):
        local(grad).clamp_(-limit, limit)


def as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """List the parameters, with their replacements for those that a script has held since before `prepare`."""
    return [current(parameter) for parameter in ([parameters] if isinstance(parameters, Tensor) else parameters)]


def extend_torch_clipping(model: nn.Module) -> None:
    """Make the norm and clipping functions of `torch.nn.utils` correct for this model's parameters."""
    if any(owner_of(parameter) is not None for parameter in model.parameters()):
        _with_owned_experts.add(model)
    activate("torch.clipping")


def has_owned_experts() -> bool:
    """Return whether a prepared model has `ModuleList` experts, each of which only one rank holds."""
    return bool(_with_owned_experts)


def owning_parameters(tensors: list[Tensor]) -> list[Tensor]:
    """Replace each tensor that holds the values or the gradient of a `ModuleList` expert by that expert's parameter."""
    owned = [p for model in _with_owned_experts for p in model.parameters() if owner_of(p) is not None]
    pairs = [(p, each) for p in owned for each in (p, p.grad) if each is not None and each.numel()]
    by_address = {read_address(each): p for p, each in pairs if type(each) in (Tensor, nn.Parameter)}
    return [by_address.get(read_address(t), t) if owned and type(t) is Tensor and t.is_cpu else t for t in tensors]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(parameter, parameter.grad) for parameter in as_list(parameters) if parameter.grad is not None]


def _all_reduced(grad: Tensor) -> Tensor:
    if isinstance(grad, DTensor) and any(placement.is_partial() for placement in grad.placements):
        return grad.redistribute(placements=[Replicate() if each.is_partial() else each for each in grad.placements])
    return grad


def _is_counted_here(parameter: Tensor, grad: Tensor, ranks: Ranks | None) -> bool:
    """Return whether this rank counts the gradient. Of the ranks that hold the same values, only the first does."""
    if isinstance(grad, DTensor):
        position = zip(grad.device_mesh.get_coordinate() or (), grad.placements, strict=True)
        is_first = all(index == 0 for index, placement in position if placement.is_replicate())
        # Under tensor parallelism, a mesh over data-parallel ranks has a twin for each other tensor-parallel rank.
        return _includes_rank_0(grad.device_mesh) and is_first
    return ranks is None or is_rank_local(parameter) or ranks.rank == (owner_of(parameter) or 0)


@functools.lru_cache(maxsize=16)
def _includes_rank_0(mesh: DeviceMesh) -> bool:
    return 0 in mesh.mesh


def _norm(values: Tensor, norm_type: float) -> Tensor:
    """Return a plain tensor's norm in fp32. A large one on the CPU is summed in rows, to stay accurate."""
    norm = functools.partial(torch.linalg.vector_norm, ord=norm_type)
    dtype = torch.promote_types(values.dtype, torch.float32)
    if not values.is_cpu or values.numel() <= _SUMMED_AT_ONCE:  # a GPU sums in a tree
        return norm(values, dtype=dtype).float()
    flat = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).reshape(-1)  # without a copy
    whole_rows, rest = flat.tensor_split([len(flat) - len(flat) % _SUMMED_AT_ONCE])
    rows = whole_rows.view(-1, _SUMMED_AT_ONCE)
    pieces = [rows] if values.dtype == dtype else rows.split(_UPCAST_AT_ONCE * torch.get_num_threads())
    parts = [norm(piece, dim=1, dtype=dtype) for piece in (*pieces, rest[None]) if piece.numel()]
    return norm(torch.cat(parts).double()).float()
