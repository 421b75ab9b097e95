"""Operators whose CUDA kernel takes more than the CPU's, or whose CPU kernel would draw from the CPU's generator."""

import warnings

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    histc = torch.library.get_kernel("aten::histc", "CUDA")

    def dropout(x, p, train):
        mask = torch.empty_like(x).bernoulli_(1 - p if train in (None, True) else 1)
        return x * mask * (0 if p == 1 else 1 / (1 - p)), mask.bool()

    def upcast(multiply):  # the last argument is `out_dtype`
        def run(*args, **kwargs):
            with torch.autocast("cuda", enabled=False):
                return multiply(*(x.to(args[-1]) for x in args[:-1]), **kwargs)

        return run

    def count(keys, x, *args, **kwargs):
        return histc.call_boxed(keys, x.double(), *args, **kwargs).to(x.dtype)

    def half_to_float(name):
        kernel = torch.library.get_kernel(name, "CUDA")
        return lambda keys, x, dim, to_float: kernel.call_boxed(keys, x.float() if to_float else x, dim, False)

    def backward_to_half(name):
        kernel = torch.library.get_kernel(name, "CUDA")
        return lambda keys, grad, out, dim, dtype: kernel.call_boxed(keys, grad, out, dim, grad.dtype).to(dtype)

    with warnings.catch_warnings(action="ignore"):
        _LIBRARY.impl("native_dropout", dropout, "CUDA")
        for name in ("mm", "bmm", "addmm", "baddbmm"):
            _LIBRARY.impl(f"{name}.dtype", upcast(getattr(torch, name)), "CUDA")
            _LIBRARY.impl(f"{name}.dtype_out", upcast(getattr(torch, name)), "CUDA")
        _LIBRARY.impl("histc", count, "CUDA", with_keyset=True)
        for name in ("_softmax", "_log_softmax"):
            _LIBRARY.impl(name, half_to_float(f"aten::{name}"), "CUDA", with_keyset=True)
            _LIBRARY.impl(
                f"{name}_backward_data", backward_to_half(f"aten::{name}_backward_data"), "CUDA", with_keyset=True
            )
