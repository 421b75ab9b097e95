"""Random operands for the grouped GEMMs and an expert layer, and checks against their definitions in fp64."""

import random

import torch
import torch.nn.functional as F

from accelerate_kt.kernels import build, grouped_gemm
from accelerate_kt.kernels.bindings import Gather, ScatterAdd
from accelerate_kt.moe.ops.mlp import activated, swiglu
from accelerate_kt.quantization.registry import QUANTIZERS, formats_of
from helpers.formats import fp8_settings

FORMATS = ["float32", "bfloat16", "float16", "int8", "int4", "fp8", "mxfp4", "nl4", "nvfp4"]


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
        return formats_of(fp8_settings(8, 16))[0].view(values, scales)
    if format == "mxfp4":
        blocks = torch.randint(256, (experts, rows, -(-columns // 32), 16), dtype=torch.uint8)
        scales = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
        return formats_of({"quant_method": "mxfp4"})[0].view(blocks, scales)
    if format == "nvfp4":
        values = torch.randint(256, (experts, rows, -(-columns // 2)), dtype=torch.uint8)
        scales = torch.randint(127, (experts, rows, -(-columns // 16)), dtype=torch.uint8).view(torch.float8_e4m3fn)
        return formats_of({"quant_algo": "NVFP4"})[0].view(values, scales, torch.rand(experts) / 400)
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


def check_four_bit_rows(format, dtype):
    stack = random_stack(format, 2, 20, 1056)
    assert torch.equal(grouped_gemm.upcast_expert(stack, 1, dtype).double(), exact(stack, dtype)[1])


def check_long_rows(rows, columns, dtype):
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


def gated(gate_up):
    gate, value = gate_up.chunk(2, -1)
    return F.silu(gate) * value


def by_definition(tokens, topk_ids, weights, up, activation, down):
    def project(inputs, p):
        weight = p.weight if p.lora_a is None else p.weight + p.lora_b @ p.lora_a
        return inputs @ weight.mT + (0 if p.bias is None else p.bias[:, None])

    outputs = project(activation(project(tokens, up)), down)
    share = (weights * (topk_ids == torch.arange(len(up.weight))[:, None, None])).sum(-1, keepdim=True)
    return (outputs * share).sum(0)
