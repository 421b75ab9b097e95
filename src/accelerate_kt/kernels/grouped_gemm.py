"""Grouped GEMM and its weight gradient, on any device: in the C++ kernel where that can, and otherwise in torch.

Rows are sorted by expert, and `counts[i]` of them belong to `experts[i]`.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from accelerate_kt.kernels import bindings
from accelerate_kt.kernels.bindings import Gather, Rows, ScatterAdd, copied, source_of
from accelerate_kt.quantization.base import Weights

Term = tuple[Rows, Weights]  # [rows, in] and [experts, out, in]


def gather(source: Tensor, order: Tensor) -> Rows:
    """Select `source[order]` for several GEMMs. The kernel needs no copy; for torch it is made once, here."""
    return Gather(source, order) if _kernel_supports([source]) else source.index_select(0, order)


def grouped_gemm(
    terms: Sequence[Term], experts: Sequence[int], counts: Sequence[int], into: ScatterAdd | None = None
) -> Tensor:
    """Return `inputs @ stack[expert].T` for each expert's rows, summed over the terms: [rows, out], in their dtype.

    With `into`, add that to its `sums` and return those.
    """
    sources = [source_of(rows) for rows, _ in terms]
    if bindings.supports_inputs(sources) and _kernel_supports(sources, *(stack for _, stack in terms)):
        return bindings.grouped_gemm(terms, experts, counts, into)
    plain, results = [(copied(rows), stack) for rows, stack in terms], []
    for expert, span in zip(experts, spans(counts), strict=True):
        first, *others = ((inputs[span], upcast_expert(stack, expert, inputs.dtype).T) for inputs, stack in plain)
        results.append(functools.reduce(lambda result, pair: result.addmm_(*pair), others, torch.mm(*first)))
    result = torch.cat(results) if len(results) > 1 else results[0]
    return result if into is None else scatter_add(into, result, counts)


def scatter_add(into: ScatterAdd, values: Tensor, counts: Sequence[int]) -> Tensor:
    """Add `values`, [rows, columns], to their rows of `into.sums`, in a fixed order, and return those."""
    values = values.to(into.sums.dtype) if into.scales is None else values * into.scales
    # A GPU adds in any order, so there each expert adds by itself: its rows are all different.
    for span in spans([sum(counts)] if values.is_cpu else counts):
        into.sums.index_add_(0, into.order[span], values[span])
    return into.sums


def grouped_wgrad(left: Rows, right: Rows, experts: Sequence[int], counts: Sequence[int], result: Tensor) -> None:
    """Set `result[expert]`, [out, in], to `left.T @ right` over that expert's [rows, out] and [rows, in]."""
    if result.stride(2) != 1:
        left, right, result = right, left, result.mT
    is_direct = result.dtype in (torch.float32, torch.bfloat16) and result.is_contiguous()
    if is_direct and _kernel_supports([source_of(left), source_of(right)]):
        bindings.grouped_wgrad(left, right, experts, counts, result)
        return
    left, right = copied(left), copied(right)
    for expert, span in zip(experts, spans(counts), strict=True):
        result[expert] = left[span].T @ right[span]


def spans(counts: Sequence[int]) -> list[slice]:
    """Return each expert's rows."""
    return [slice(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


def upcast_expert(stack: Weights, expert: int, dtype: torch.dtype) -> Tensor:
    """Return one expert's [out, in], upcast or dequantized to `dtype`. Do not write into it."""
    if isinstance(stack, Tensor):
        return stack[expert].to(dtype)
    if bindings.supports(dtype, stack):
        return bindings.dequantize(stack, expert, dtype)
    if dtype != torch.float64 and bindings.supports(torch.float32, stack):
        return bindings.dequantize(stack, expert, torch.float32).to(dtype)
    return stack[expert : expert + 1].dequantize(dtype)[0]


def _kernel_supports(inputs: Sequence[Tensor], *stacks: Weights) -> bool:
    is_plain = all(tensor.is_cpu and tensor.is_contiguous() for tensor in inputs)
    return is_plain and bindings.supports(inputs[0].dtype, *inputs, *stacks)
