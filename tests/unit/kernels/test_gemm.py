"""Seeded properties of the grouped GEMMs, compiled and in torch, against fp64."""

import ctypes
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from accelerate_kt.kernels import bindings, build, grouped_gemm
from accelerate_kt.kernels.bindings import Gather, ScatterAdd
from accelerate_kt.moe.ops.mlp import activated, swiglu
from accelerate_kt.quantization.base import concatenate_rows
from accelerate_kt.quantization.registry import QUANTIZERS, format_of
from helpers.commands import ROOT
from helpers.formats import fp8_settings

FORMATS = ["float32", "bfloat16", "float16", "int8", "int4", "fp8", "mxfp4"]
SIZES = [2, 6, 16, 30, 64, 130, 300, 1100]  # around a vector, a panel and a block


def random_stack(format, experts, rows, columns):
    """With every code of a quantized format in use."""
    weights = torch.randn(experts, rows, columns)
    if format in QUANTIZERS:
        return QUANTIZERS[format].quantize(weights)
    if format == "fp8":
        codes = torch.randint(256, weights.shape, dtype=torch.uint8)
        scales = torch.rand(experts, -(-rows // 8), -(-columns // 16)).to(random.choice([torch.float32, torch.float16]))
        values = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
        return format_of(fp8_settings(8, 16)).view(values, scales)
    if format == "mxfp4":
        blocks = torch.randint(256, (experts, rows, -(-columns // 32), 16), dtype=torch.uint8)
        scales = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
        return format_of({"quant_method": "mxfp4"}).view(blocks, scales)
    return weights.to(getattr(torch, format))


def exact(stack, dtype):
    return (stack.to(dtype) if isinstance(stack, torch.Tensor) else stack.dequantize(dtype)).double()


def random_groups():
    experts = sorted(random.sample(range(4), random.randint(1, 3)))
    return experts, [random.choice([1, 2, 7, 13, 50, 600]) for _ in experts]


def assert_near(actual, expected):
    assert (actual - expected).norm() <= (1e-5 if actual.dtype == torch.float32 else 0.01) * expected.norm()


def check_products(seed, dtype):
    random.seed(seed)
    torch.manual_seed(seed)
    (experts, counts), format = random_groups(), FORMATS[seed % len(FORMATS)]
    stack = random_stack(format, 4, random.choice(SIZES[:-1]) + seed % 3, random.choice(SIZES))
    stack = stack.mT if seed % 2 else stack
    thin = torch.randn(4, 4, stack.shape[1]).mT
    terms = [(torch.randn(sum(counts), each.shape[2]).to(dtype), each) for each in (stack, thin)][
        : random.randint(1, 2)
    ]
    expected = sum(
        torch.cat([rows.double() @ exact(each, dtype)[e].T for e, rows in zip(experts, x.split(counts), strict=True)])
        for x, each in terms
    )
    assert_near(result := grouped_gemm.grouped_gemm(terms, experts, counts), expected)
    source, order = torch.randn(9, stack.shape[2]).to(dtype), torch.randint(9, (sum(counts),))
    total = ScatterAdd(torch.ones(9, stack.shape[1]), order.flip(0), torch.rand(sum(counts), 1))
    product = grouped_gemm.grouped_gemm([(source[order], stack)], experts, counts).double()
    grouped_gemm.grouped_gemm([(Gather(source, order), stack)], experts, counts, total)
    assert_near(
        total.sums.to(dtype), torch.ones_like(total.sums).double().index_add(0, total.order, product * total.scales)
    )
    assert torch.equal(grouped_gemm.upcast_expert(stack, 1, dtype).double(), exact(stack, dtype)[1])

    left, right = terms[0][0], torch.randn(sum(counts), random.choice(SIZES[:-1]) + 1).to(dtype)
    sums = torch.full((4, left.shape[1], right.shape[1]), 7.0)
    sums = sums.mT.contiguous().mT if seed % 3 else sums
    grouped_gemm.grouped_wgrad(left, Gather(right.flip(0), torch.arange(len(right)).flip(0)), experts, counts, sums)
    for expert, first, second in zip(experts, left.split(counts), right.split(counts), strict=True):
        assert_near(sums[expert].to(dtype), first.double().T @ second.double())
    assert (sums[sorted(set(range(4)) - set(experts))] == 7).all()
    return result, total.sums, sums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_compiled", [True, False])
def test_products_match_their_definition(monkeypatch, dtype, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(bindings, "library", lambda: None)
    for seed in range(42 if is_compiled else 14):
        check_products(seed, dtype)


def check_swiglu(width, dtype):
    torch.manual_seed(width)
    gate_up = (torch.randn(400, 2 * width) * torch.logspace(-3, 3, 400)[:, None]).to(dtype)
    grad, scales, wide = torch.randn(400, width).to(dtype), torch.rand(400, 1), gate_up.double().requires_grad_()
    expected = torch.nn.functional.silu(wide[:, :width]) * wide[:, width:]
    limit = 2e-6 if dtype == torch.float32 else 0.02
    (expected * scales).backward(grad.double())
    hidden, backward = activated(swiglu, gate_up, scales)
    grad_gate_up, grad_scales = backward(grad.clone())
    for ours, theirs in ((hidden, expected), (swiglu(gate_up), expected), (grad_gate_up, wide.grad)):
        errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-20)
        assert errors.max() < limit
    assert ((grad_scales - (grad * expected).sum(1)).abs() <= limit * (grad * expected).abs().sum(1) + 1e-20).all()
    assert swiglu(gate_up.index_fill(1, torch.tensor(0), torch.nan))[:, 0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [16, 24, 96])
def test_swiglu_matches_its_definition(width, dtype):
    check_swiglu(width, dtype)


def test_the_kernel_is_built_wherever_it_can_be():
    is_supported = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert (build.library() is not None) == is_supported


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_four_bit_rows_of_whole_blocks_dequantize_exactly(format, dtype):
    stack = random_stack(format, 2, 20, 1056)
    assert torch.equal(grouped_gemm.upcast_expert(stack, 1, dtype).double(), exact(stack, dtype)[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns"), [(700, 7168), (40, 2**15), (40, 2**16), (20, 2**16 + 2)])
def test_rows_too_long_to_take_many_at_once(rows, columns, dtype):
    torch.manual_seed(0)
    inputs, stack = torch.randn(rows, columns).to(dtype), torch.randn(1, 40, columns).bfloat16()
    for weights in (stack, stack.mT.contiguous().mT):
        assert_near(grouped_gemm.grouped_gemm([(inputs, weights)], [0], [rows]), inputs.double() @ stack[0].double().T)


def check_threads(dtype):
    results = []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        results.append([check_products(seed, dtype) for seed in range(7)])
    torch.testing.assert_close(*results, rtol=0, atol=0 if build.library() else 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_number_of_threads_changes_no_bit(dtype):
    check_threads(dtype if build.has_bf16() else torch.float32)  # in which such a CPU computes


def in_a_process(code, **variables):
    variables |= {"PYTHONPATH": str(ROOT / "tests")}
    code = f"import torch; from test_gemm import *; {code}"
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True, capture_output=True)


@pytest.mark.commands
def test_on_a_cpu_with_only_avx2():
    code = "[check_products(seed, torch.float32) for seed in range(42)]; check_swiglu(96, torch.float32)"
    code += "; print(bool(build.library()), build.has_bf16())"
    assert in_a_process(code, ATEN_CPU_CAPABILITY="avx2").stdout.split() == [
        str(bool(build.library())).encode(),
        b"False",
    ]


@pytest.mark.commands
def test_in_bf16_without_amx():
    code = "build.has_amx = lambda: False; [check_products(seed, torch.bfloat16) for seed in range(42)]"
    assert in_a_process(f"{code}; print(bool(build.library()))").stdout.split() == [str(bool(build.library())).encode()]


@pytest.mark.commands
def test_without_a_compiler_torch_computes_and_the_user_is_told_once(tmp_path):
    code = "[check_products(seed, torch.float32) for seed in range(7)]"
    said = in_a_process(code, CXX="no-such-compiler", XDG_CACHE_HOME=str(tmp_path)).stderr.decode()
    assert said.count("could not be built") == said.count("no-such-compiler") == bool(build.library())


@pytest.mark.commands
@pytest.mark.parametrize(
    "damage",
    [lambda code: b"", lambda code: code[: len(code) // 2], lambda code: bytes(len(code))],
    ids=["empty", "truncated", "zeroed"],
)
def test_a_damaged_library_in_the_cache_is_built_again(tmp_path, monkeypatch, damage):
    (tmp_path / "grouped.cpp").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = ["c++", "-shared", "-fPIC"]
    file = Path(build._build(command))
    first = file.stat().st_ino
    assert Path(build._build(command)).stat().st_ino == first
    file.write_bytes(damage(file.read_bytes()))
    assert ctypes.CDLL(build._build(command)).answer() == 42


@pytest.mark.parametrize(("name", "error"), [("int8", 0.008), ("int4", 0.095)])
@pytest.mark.parametrize("columns", [5, 32, 200])
def test_quantizing_keeps_weights_near(name, error, columns):
    torch.manual_seed(columns)
    weights = torch.randn(3, 50, columns) * torch.logspace(-6, 3, 50)[:, None]
    weights[0, 0] = 0
    restored = QUANTIZERS[name].quantize(weights).dequantize(torch.float32)
    assert (restored[0, 0] == 0).all()
    assert ((restored - weights)[1:].norm(dim=(0, 2)) / weights[1:].norm(dim=(0, 2))).mean() < error


@pytest.mark.parametrize("name", QUANTIZERS)
def test_stated_bytes_for_a_weight(name):
    assert QUANTIZERS[name].quantize(torch.randn(4, 256)).nbytes == 1024 * QUANTIZERS[name].bytes_per_weight


@pytest.mark.parametrize("rows", [8, 12, 5])
def test_joined_matrices_keep_their_scales_where_a_block_is_partial(rows):
    parts = [random_stack("fp8", 1, rows, 20)[0] for _ in range(2)]
    expected = torch.cat([part.dequantize(torch.float32) for part in parts])
    assert torch.equal(concatenate_rows(parts).dequantize(torch.float32), expected)
