"""Patches for torch's own clipping functions, applied once a model trains parameters of different kinds."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.experts.shards import owner_of
from accelerate_kt.fsdp2.clipping import as_list, clip_norm, clip_values
from accelerate_kt.patching.patch import apply, around, patches_in
from accelerate_kt.ranks import Ranks

Original = Callable[..., Any]


@functools.cache
def patch_torch_clipping() -> None:
    apply(patches_in(sys.modules[__name__]), aliases_in="")


def _any_is_spread(parameters: list[Tensor]) -> bool:
    return any(isinstance(parameter, DTensor) or owner_of(parameter) is not None for parameter in parameters)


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
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The gradients' norm is {norm.item()}, and `error_if_nonfinite` is set.")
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
