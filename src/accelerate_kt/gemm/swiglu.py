"""The activation of most experts, `silu(gate) * value`, without torch's intermediate tensors."""

import torch
from torch import Tensor

from accelerate_kt.gemm import compiled


def swiglu(raised: Tensor) -> Tensor:
    """A row holds its gates, then its values."""
    if not raised.requires_grad and compiled.takes_for_swiglu(raised):
        return compiled.swiglu(raised)
    gate, value = raised.chunk(2, -1)
    return torch.nn.functional.silu(gate.contiguous()) * value
