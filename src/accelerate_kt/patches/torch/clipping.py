"""Patches for torch's norm and clipping functions, for models with host experts or with several meshes."""

import functools
from collections.abc import Iterable

import torch
from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.moe.parallel.sharding import owner_of
from accelerate_kt.optim.clipping import (
    as_list,
    clip_norm,
    clip_values,
    has_owned_experts,
    owning_parameters,
    scale_to_norm,
    total_norm,
)
from accelerate_kt.patching.patch import Original, apply_module, around

_LARGE = 2**20  # values, beyond which the error of torch's own norm on a CPU nears 1e-5


@functools.cache
def apply_patches() -> None:
    apply_module(__name__, aliases_in="")


def _any_is_sharded(parameters: list[Tensor]) -> bool:
    return any(isinstance(parameter, DTensor) or owner_of(parameter) is not None for parameter in parameters)


def _is_summed_badly(tensor: Tensor) -> bool:
    return tensor.is_cpu and (tensor.numel() > _LARGE or tensor.dtype == torch.bfloat16)


def _require_finite(norm: Tensor) -> None:
    if not norm.isfinite():
        raise RuntimeError(f"The gradients' norm is {norm.item()}, and `error_if_nonfinite` is set.")


def _require_replicated(tensors: list[Tensor]) -> None:
    """Refuse plain tensors that differ between ranks, because only rank 0's will be counted."""
    if len(set(Ranks().all_gather(str(total_norm(zip(tensors, tensors, strict=True), 2, None).item())))) > 1:
        raise ValueError(
            "`get_total_norm` got plain tensors that differ between ranks, and cannot tell how they add up. Pass the "
            "parameters' own `.grad`, not copies, after the last backward pass of a step. Or use `clip_grad_norm_`."
        )


@around(
    nn.utils,
    "get_total_norm",
    why="It fails on two meshes, misses other ranks' `ModuleList` experts, and is inexact for large or bf16 tensors.",
    until="Never.",
)
def get_total_norm(
    original: Original,
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    owners = owning_parameters(tensors)
    # A rank has no gradients if only other ranks' `ModuleList` experts train.
    if _any_is_sharded(owners) or (not tensors and has_owned_experts() and Ranks().size > 1):
        _require_replicated([owner for owner in owners if not _any_is_sharded([owner])])
        norm = total_norm(zip(owners, tensors, strict=True), norm_type, Ranks()).float().to(PartialState().device)
    elif float(norm_type) > 0 and any(map(_is_summed_badly, tensors)):
        dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors], torch.float32)
        norm = total_norm(zip(owners, tensors, strict=True), norm_type, None).to(dtype).to(tensors[0].device)
    else:
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    if error_if_nonfinite:
        _require_finite(norm)
    return norm


@around(nn.utils, "clip_grads_with_norm_", why="It fails on tensors on different meshes.", until="torch groups them.")
def clip_grads_with_norm(
    original: Original,
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    parameters = as_list(parameters)
    if _any_is_sharded(parameters):
        scale_to_norm(parameters, max_norm, total_norm.full_tensor() if isinstance(total_norm, DTensor) else total_norm)
    else:
        original(parameters, max_norm, total_norm, foreach)


@around(
    nn.utils,
    "clip_grad_norm_",
    why="It fails on two meshes, and over `ModuleList` experts each rank would silently clip by a norm of its own.",
    until="Never.",
)
def clip_grad_norm(
    original: Original,
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    parameters = as_list(parameters)
    if not _any_is_sharded(parameters):
        return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    norm = clip_norm(parameters, max_norm, norm_type, Ranks())
    if error_if_nonfinite:
        _require_finite(norm)
    return norm.to(PartialState().device)  # where NCCL can gather it


@around(nn.utils, "clip_grad_value_", why="It fails on tensors on different meshes.", until="torch groups them.")
def clip_grad_value(
    original: Original, parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    parameters = as_list(parameters)
    if _any_is_sharded(parameters):
        clip_values(parameters, clip_value)
    else:
        original(parameters, clip_value, foreach)
