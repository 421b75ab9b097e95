"""The dtype in which experts compute, and autocast around them. The doctor runs this file without the package."""

import functools
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


def precision_of(tokens: torch.Tensor) -> torch.dtype:
    """Return the dtype in which stock code would multiply these tokens."""
    device = tokens.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tokens.dtype


@contextmanager
def without_autocast(tokens: torch.Tensor) -> Iterator[None]:
    """Switch autocast off, on the host and on the device of `tokens`."""
    devices = {"cpu"} if tokens.is_cpu else filter(torch.amp.is_autocast_available, ("cpu", tokens.device.type))
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, devices):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def require_first_order() -> None:
    """Raise if this backward pass records a graph. Call it first in one that autograd cannot differentiate.

    `once_differentiable` is not enough: `torch.autograd.grad` prunes its error, and drops the terms silently.
    """
    if torch.is_grad_enabled():
        raise RuntimeError(
            "The expert engine has no second derivatives, so a backward pass through host experts cannot use "
            "`create_graph=True`, as gradient penalties, Hessian products and `jvp` do. Run that job with KT off."
        )


def compute_dtype(precision: torch.dtype) -> torch.dtype:
    """Return the dtype in which the CPU computes: `precision`, or fp32 where the CPU would have to emulate that."""
    if precision == torch.bfloat16 and _has_fast_bf16():
        return precision
    return torch.promote_types(precision, torch.float32)


@functools.cache
def _has_fast_bf16() -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # On x86, oneDNN also says yes to plain AVX-512, where it emulates bf16 more slowly than it runs fp32.
    return platform.machine().lower() not in ("x86_64", "amd64") or torch.cpu._is_avx512_bf16_supported()
