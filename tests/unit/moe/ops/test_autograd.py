"""Seeded properties of the engine's arithmetic, against autograd on a dense formula in fp64."""

import os
import random
import subprocess
import sys

import pytest
import torch

from accelerate_kt.kernels import precision
from accelerate_kt.moe.ops import autograd
from accelerate_kt.moe.ops.autograd import run_experts
from accelerate_kt.moe.ops.mlp import Projection, swiglu
from accelerate_kt.moe.weights.storage import local_weights
from accelerate_kt.utils import host_memory
from accelerate_kt.utils.host_memory import recycled_on_host
from helpers.gemm import by_definition, gated


def random_case(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    experts, tokens, top = pick.randint(1, 6), pick.choice([0, 1, 7, 33]), pick.randint(1, 4)
    width, inner, rank = pick.randint(2, 9), pick.randint(2, 9), pick.randint(1, 3)

    def projection(out, in_):
        weight = torch.randn(experts, out, in_) if pick.random() < 0.5 else torch.randn(experts, in_, out).mT
        bias = torch.randn(experts, out) if pick.random() < 0.5 else None
        lora = (
            (torch.randn(experts, rank, in_), torch.randn(experts, out, rank)) if pick.random() < 0.6 else (None,) * 2
        )
        return [weight, bias, *lora]

    tensors = [
        torch.randn(tokens, width),
        torch.rand(tokens, top),
        *projection(2 * inner, width),
        *projection(width, inner),
    ]
    trainable = [pick.random() < 0.6 for _ in tensors]
    trainable[1] = True
    # Repeats within a token, and topk_ids that this rank does not hold.
    return tensors, trainable, torch.randint(-1, experts + 1, (tokens, top))


def evaluate(function, case, stored, dtype):
    tensors, trainable, topk_ids = case
    leaves = [
        t if t is None else t.to(stored).to(dtype).requires_grad_(on) for t, on in zip(tensors, trainable, strict=True)
    ]
    result = function(leaves[0], topk_ids, leaves[1], Projection(*leaves[2:6]), gated, Projection(*leaves[6:]))
    wanted = [t for t in leaves if t is not None and t.requires_grad]
    upstream = torch.linspace(-1, 1, result.numel()).view_as(result).to(stored).to(dtype)
    return [result, *torch.autograd.grad(result, wanted, upstream)]


@pytest.mark.parametrize("seed", range(60))
def test_values_and_gradients(seed):
    actual, expected = (
        evaluate(f, random_case(seed), torch.float64, torch.float64) for f in (run_experts, by_definition)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "fast_bf16"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float16, False)]
)
@pytest.mark.parametrize("seed", range(10))
def test_16_bit_types_on_either_kind_of_cpu(monkeypatch, seed, dtype, fast_bf16):
    monkeypatch.setattr(precision, "_has_fast_bf16", lambda: fast_bf16)
    actual = evaluate(run_experts, random_case(seed), dtype, dtype)
    for ours, exact in zip(actual, evaluate(by_definition, random_case(seed), dtype, torch.float64), strict=True):
        assert ours.dtype == dtype
        assert (ours - exact).norm() <= 0.04 * exact.norm()


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
def test_a_batch_whose_sums_lie_on_huge_pages(dtype, error):
    torch.manual_seed(0)
    tokens = torch.randn(host_memory._LARGE // (512 * dtype.itemsize), 512)
    stacks = [torch.randn(2, 8, 512) / 20, *[None] * 3, torch.randn(2, 512, 4), *[None] * 3]
    case = [tokens, torch.rand(len(tokens), 2), *stacks], [True] * 10, torch.randint(2, (len(tokens), 2))
    expected = evaluate(by_definition, case, dtype, torch.float64)
    for _ in range(2):  # the second time, the memory may have been used
        for ours, exact in zip(evaluate(run_experts, case, dtype, dtype), expected, strict=True):
            assert ours.dtype == dtype
            assert (ours - exact).norm() <= error * exact.norm()


def test_autocast_does_not_reach_inside():
    expected = evaluate(run_experts, random_case(3), torch.float32, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        actual = evaluate(run_experts, random_case(3), torch.float32, torch.float32)
    assert expected[0].numel()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_bf16_is_upcast_on_a_cpu_without_it_and_fp32_is_never_downcast():
    assert precision.compute_dtype(torch.float32) == torch.float32
    code = (
        "import torch; from accelerate_kt.kernels.precision import compute_dtype; print(compute_dtype(torch.bfloat16))"
    )
    older_cpu = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=older_cpu, text=True).strip() == "torch.float32"


def test_memory_is_reused_only_once_nothing_refers_to_it():
    first = recycled_on_host((3, 2**19), torch.float32).fill_(1)
    place, view = first.data_ptr(), first[1].detach()
    del first
    other = recycled_on_host((3, 2**19), torch.float32).fill_(2)
    assert (view == 1).all()
    del view
    assert other.data_ptr() != place
    assert recycled_on_host((3, 2**19), torch.float32).data_ptr() == place or sys.platform != "linux"


def test_large_gradients_reach_their_parameters_without_a_copy(monkeypatch):
    places = []

    def watched(*args):
        places.append((buffer := recycled_on_host(*args)).data_ptr())
        return buffer

    monkeypatch.setattr(autograd, "recycled_on_host", watched)
    up, down = (torch.randn(4, rows, 512, requires_grad=True) for rows in (1024, 512))
    for used in (4, 2):  # the second time, idle experts must not show the first's gradients
        up.grad = down.grad = None
        places.clear()
        first, second = (autograd.Projection(local_weights(stack)) for stack in (up, down))
        topk_ids = torch.arange(used)[:, None]
        autograd.run_experts(
            torch.randn(used, 512), topk_ids, torch.ones(used, 1), first, swiglu, second
        ).sum().backward()
        assert [up.grad.data_ptr(), down.grad.data_ptr()] == places
        assert up.grad.flatten(1).any(1).tolist() == [expert < used for expert in range(4)]
