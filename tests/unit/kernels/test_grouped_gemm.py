"""Seeded properties of the grouped GEMMs, compiled and in torch, against fp64."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from accelerate_kt.kernels import bindings, build
from accelerate_kt.quantization.base import concatenate_rows
from accelerate_kt.quantization.registry import QUANTIZERS
from helpers.commands import ROOT
from helpers.gemm import (
    check_four_bit_rows,
    check_long_rows,
    check_products,
    check_swiglu,
    check_threads,
    random_stack,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_compiled", [True, False])
def test_products_match_their_definition(monkeypatch, dtype, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(bindings, "library", lambda: None)
    for seed in range(42 if is_compiled else 14):
        check_products(seed, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [16, 24, 96])
def test_swiglu_matches_its_definition(width, dtype):
    check_swiglu(width, dtype)


def test_the_kernel_is_built_wherever_it_can_be():
    is_supported = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert (build.library() is not None) == is_supported


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nl4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_four_bit_rows_of_whole_blocks_dequantize_exactly(format, dtype):
    check_four_bit_rows(format, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns"), [(700, 7168), (40, 2**15), (40, 2**16), (20, 2**16 + 2)])
def test_rows_too_long_to_take_many_at_once(rows, columns, dtype):
    check_long_rows(rows, columns, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_number_of_threads_changes_no_bit(dtype):
    check_threads(dtype if build.has_bf16() else torch.float32)  # in which such a CPU computes


def in_a_process(code, **variables):
    variables |= {"PYTHONPATH": str(ROOT / "tests")}
    code = f"import torch; from helpers.gemm import *; {code}"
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


@pytest.mark.parametrize(("name", "error"), [("int8", 0.008), ("int4", 0.095), ("nl4", 0.08)])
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
    stack = random_stack("fp8", 2, rows, 20)
    parts = [stack[0], stack[1]]
    expected = torch.cat([part.dequantize(torch.float32) for part in parts])
    assert torch.equal(concatenate_rows(parts).dequantize(torch.float32), expected)
