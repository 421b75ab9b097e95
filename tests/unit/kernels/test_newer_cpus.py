"""The kernel's code for AVX-512, its BF16 extension and AMX, on whichever x86 CPU runs the tests."""

import pytest
import torch

from accelerate_kt.kernels import build
from accelerate_kt.moe.ops.autograd import run_experts
from accelerate_kt.moe.ops.mlp import Projection, swiglu
from helpers import gemm
from helpers.gemm import by_definition, gated
from helpers.newer_cpu import pretend

pytestmark = pytest.mark.commands
CPUS = {"avx512": (torch.float32, False), "bf16": (torch.bfloat16, False), "amx": (torch.bfloat16, True)}


@pytest.fixture(params=CPUS)
def dtype(request, monkeypatch):
    dtype, with_amx = CPUS[request.param]
    called = pretend(monkeypatch, with_amx)
    yield dtype
    assert any(used == dtype for _, used in called) == bool(build.library())


def test_products(dtype):
    for seed in range(42):
        gemm.check_products(seed, dtype)


def test_swiglu(dtype):
    gemm.check_swiglu(96, dtype)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nl4", "nvfp4"])
def test_four_bit_rows(format, dtype):
    gemm.check_four_bit_rows(format, dtype)


@pytest.mark.sampled
@pytest.mark.parametrize(("rows", "columns"), [(700, 7168), (40, 2**15)])
def test_long_rows(rows, columns, dtype):
    gemm.check_long_rows(rows, columns, dtype)


def test_the_number_of_threads_changes_no_bit(dtype):
    gemm.check_threads(dtype)


def test_a_layer_with_adapters_forward_and_backward(dtype):
    torch.manual_seed(0)
    experts, count, width, inner, rank = 5, 300, 160, 48, 8
    topk_ids, grad = torch.rand(count, experts).topk(2).indices, torch.randn(count, width).to(dtype)
    tensors = [torch.randn(count, width).to(dtype), torch.rand(count, 2).to(dtype)]
    for out, in_ in ((2 * inner, width), (width, inner)):
        shapes = (out, in_), (out,), (rank, in_), (out, rank)
        tensors += [torch.randn(experts, *shape) / shape[-1] ** 0.5 for shape in shapes]

    def evaluate(function, activation, leaves):
        tokens, topk_weights, *held = leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        result = function(tokens, topk_ids, topk_weights, Projection(*held[:4]), activation, Projection(*held[4:]))
        return result, *torch.autograd.grad(result, leaves, grad.to(result.dtype))

    expected = evaluate(by_definition, gated, [tensor.double() for tensor in tensors])
    for ours, exact in zip(evaluate(run_experts, swiglu, tensors), expected, strict=True):
        gemm.assert_near(ours.to(dtype), exact)
