"""Which expert weights train in bf16 under `kt_expert_optimizer: lean`, and how their gradients accumulate."""

import functools
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.kernels.adamw import add_stochastically
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.utils.record import record_of, update_record

_SEED_STRIDE = 0x9E3779B1  # so that the seeds of different steps, each plus an expert's number, stay apart


def is_lean(parameter: Tensor) -> bool:
    """Whether this is an expert weight that the lean optimizer trains."""
    return "rounding_key" in record_of(parameter) and parameter.dtype == torch.bfloat16 and parameter.requires_grad


def by_expert(tensor: Tensor) -> Tensor:
    """View this rank's part of a weight, or of a tensor of its shape, as [experts, size]."""
    part = local(tensor.detach())
    return part.view(part.shape[:-2].numel(), part.shape[-2:].numel())


def rounding_seed(parameter: Tensor, count: int) -> int:
    """Return the seed of this rank's first expert in a weight, for the step or the backward pass of this number."""
    first = parameter.__create_chunk_list__()[0].offsets[0] if isinstance(parameter, DTensor) else 0
    return record_of(parameter)["rounding_key"] + count * _SEED_STRIDE + first


def accumulating_stochastically(parameter: nn.Parameter) -> Tensor:
    """Return a view of a bf16 weight, whose gradient will be added to `.grad` with stochastic rounding.

    autograd rounds to the nearest bf16, which drops any term below 0.2% of the sum so far.
    """
    view = parameter.view(parameter.shape)
    assert view.grad_fn is not None
    accumulator = view.grad_fn.next_functions[0][0]
    assert accumulator is not None
    if "is_lean" not in (notes := cast(dict[str, bool], accumulator.metadata)):
        notes["is_lean"] = True
        accumulator.register_prehook(functools.partial(_accumulate, parameter))
    return view


@torch.no_grad()
def _accumulate(parameter: nn.Parameter, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """Hand autograd the sum as if it were the first gradient. It keeps that tensor, and runs the user's hooks."""
    (grad,), total = grads, parameter.grad
    if total is None:
        update_record(parameter, accumulated=0)
    if total is None or grad is None:
        return None
    update_record(parameter, accumulated=(count := record_of(parameter).get("accumulated", 0) + 1))
    add_stochastically(by_expert(total), by_expert(grad.contiguous()), rounding_seed(parameter, -count))
    parameter.grad = None
    return (total,)
