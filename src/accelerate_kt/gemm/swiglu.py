"""The activation of most experts, `silu(gate) * value`, without torch's intermediate tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from accelerate_kt.gemm import compiled


def swiglu(raised: Tensor) -> Tensor:
    """A row holds its gates, then its values."""
    if compiled.takes_for_swiglu(raised):
        return _Compiled.apply(raised)
    gate, value = raised.chunk(2, -1)
    return torch.nn.functional.silu(gate.contiguous()) * value


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raised: Tensor) -> Tensor:
        ctx.save_for_backward(raised)
        return compiled.swiglu(raised)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return compiled.swiglu(ctx.saved_tensors[0], grad.contiguous())
