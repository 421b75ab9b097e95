"""Patches for torch's own norm and clipping functions, for a model with host experts or parameters of several kinds."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.moe.parallel.sharding import owner_of
from accelerate_kt.optim.clipping import as_list, clip_norm, clip_values, scale_to_norm, total_norm
from accelerate_kt.patching.patch import apply_module, around
from accelerate_kt.utils.write_tracking import read_address

Original = Callable[..., Any]
_LARGE = 2**20  # values, beyond which the error of torch's own norm on a CPU nears 1e-5
_with_listed_experts: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # that are split between ranks


def patch_torch_clipping(model: nn.Module) -> None:
    if any(owner_of(parameter) is not None for parameter in model.parameters()):
        _with_listed_experts.add(model)
    _patch()


@functools.cache
def _patch() -> None:
    apply_module(__name__, aliases_in="")


def _any_is_spread(parameters: list[Tensor]) -> bool:
    return any(isinstance(parameter, DTensor) or owner_of(parameter) is not None for parameter in parameters)


def _require_finite(norm: Tensor) -> None:
    if not norm.isfinite():
        raise RuntimeError(f"The gradients' norm is {norm.item()}, and `error_if_nonfinite` is set.")


def _with_owners(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor, or the listed expert's parameter whose values or gradient it holds."""
    owned = [p for model in _with_listed_experts for p in model.parameters() if owner_of(p) is not None]
    pairs = [(p, each) for p in owned for each in (p, p.grad) if each is not None and each.numel()]
    by_address = {read_address(each): p for p, each in pairs if type(each) in (Tensor, nn.Parameter)}
    return [by_address.get(read_address(t), t) if owned and type(t) is Tensor and t.is_cpu else t for t in tensors]


def _require_replicated(tensors: list[Tensor]) -> None:
    """Only rank 0's will count."""
    if len(set(Ranks().all_gather(str(total_norm(zip(tensors, tensors, strict=True), 2, None).item())))) > 1:
        raise ValueError(
            "`get_total_norm` got plain tensors that differ between ranks, and cannot tell how they add up. Pass the "
            "parameters' own `.grad`, not copies, after the last backward pass of a step. Or use `clip_grad_norm_`."
        )


@around(
    nn.utils,
    "get_total_norm",
    why="It fails on two meshes, misses other ranks' listed experts, and is 7% low on a CPU for one large gradient.",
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
    owners = _with_owners(tensors)
    # A rank has no gradients if only other ranks' listed experts train.
    if _any_is_spread(owners) or (not tensors and _with_listed_experts and Ranks().size > 1):
        _require_replicated([owner for owner in owners if not _any_is_spread([owner])])
        norm = total_norm(zip(owners, tensors, strict=True), norm_type, Ranks()).float().to(PartialState().device)
    elif float(norm_type) > 0 and any(tensor.is_cpu and tensor.numel() > _LARGE for tensor in tensors):
        norm = total_norm(zip(owners, tensors, strict=True), norm_type, None).to(tensors[0].dtype).to(tensors[0].device)
    else:
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    if error_if_nonfinite:
        _require_finite(norm)
    return norm


@around(nn.utils, "clip_grads_with_norm_", why="It fails on tensors of different kinds.", until="torch groups them.")
def clip_grads_with_norm(
    original: Original,
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    parameters = as_list(parameters)
    if _any_is_spread(parameters):
        scale_to_norm(parameters, max_norm, total_norm.full_tensor() if isinstance(total_norm, DTensor) else total_norm)
    else:
        original(parameters, max_norm, total_norm, foreach)


@around(
    nn.utils,
    "clip_grad_norm_",
    why="It fails on two meshes, and over listed experts each rank would silently clip by a norm of its own.",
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
    if not _any_is_spread(parameters):
        return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    norm = clip_norm(parameters, max_norm, norm_type, Ranks())
    if error_if_nonfinite:
        _require_finite(norm)
    return norm.to(PartialState().device)  # where NCCL can gather it


@around(nn.utils, "clip_grad_value_", why="It fails on tensors of different kinds.", until="torch groups them.")
def clip_grad_value(
    original: Original, parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    parameters = as_list(parameters)
    if _any_is_spread(parameters):
        clip_values(parameters, clip_value)
    else:
        original(parameters, clip_value, foreach)
