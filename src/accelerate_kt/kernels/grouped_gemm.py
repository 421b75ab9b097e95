"""Grouped GEMM and its weight gradient, on any device: in the C++ kernel where that can, and otherwise in torch.

Rows are sorted by expert, and `counts[i]` of them belong to `experts[i]`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import cast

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
    if _is_batch(experts, counts, *(stack for _, stack in terms)):
        (left, right), *rest = (
            (inputs.unflatten(0, (len(counts), -1)), cast(Tensor, stack).mT) for inputs, stack in plain
        )
        result = functools.reduce(lambda total, pair: total.baddbmm_(*pair), rest, torch.bmm(left, right)).flatten(0, 1)
        return result if into is None else scatter_add(into, result)
    for expert, span in zip(experts, spans(counts), strict=True):
        first, *others = ((inputs[span], upcast_expert(stack, expert, inputs.dtype).T) for inputs, stack in plain)
        results.append(functools.reduce(lambda result, pair: result.addmm_(*pair), others, torch.mm(*first)))
    result = torch.cat(results) if len(results) > 1 else results[0]
    return result if into is None else scatter_add(into, result)


def scatter_add(into: ScatterAdd, values: Tensor) -> Tensor:
    """Add `values`, [rows, columns], to their rows of `into.sums`, in a fixed order, and return those."""
    sums, order, scales, rounds = into
    if rounds is not None:
        values, order = values.index_select(0, rounds.rows), rounds.token_ids
        scales = None if scales is None else scales.index_select(0, rounds.rows)
    values = values.to(sums.dtype) if scales is None else values * scales
    for span in spans([len(order)] if rounds is None else rounds.sizes):  # a GPU adds one call's rows in any order
        sums.index_add_(0, order[span], values[span])
    return sums


def grouped_wgrad(left: Rows, right: Rows, experts: Sequence[int], counts: Sequence[int], result: Tensor) -> None:
    """Set `result[expert]`, [out, in], to `left.T @ right` over that expert's [rows, out] and [rows, in]."""
    if result.stride(2) != 1:
        left, right, result = right, left, result.mT
    is_direct = result.dtype in (torch.float32, torch.bfloat16) and result.stride(2) == 1
    if is_direct and _kernel_supports([source_of(left), source_of(right)]):
        bindings.grouped_wgrad(left, right, experts, counts, result)
        return
    left, right = copied(left), copied(right)
    if _is_batch(experts, counts, result):
        torch.bmm(left.unflatten(0, (len(counts), -1)).mT, right.unflatten(0, (len(counts), -1)), out=result)
        return
    for expert, span in zip(experts, spans(counts), strict=True):
        result[expert] = left[span].T @ right[span]


def add_low_rank(inputs: Rows, a: Tensor, b: Tensor, scale: float, experts: list[int], into: ScatterAdd) -> None:
    """Add `inputs[i] @ a[e].T @ b[e] * scale` to `into`, for `e = experts[i]`, reading only those experts' factors.

    They are [experts, rank, in] and [experts, rank, out], with any strides.
    """
    if a.dtype == b.dtype == torch.float32 and _kernel_supports([source_of(inputs)]):
        bindings.add_low_rank(inputs, a, b, scale, experts, into)
    else:
        scatter_add(into, (copied(inputs).float()[:, None] @ a[experts].float().mT @ b[experts].float())[:, 0] * scale)


def transposed(matrix: Tensor, scale: float) -> Tensor:
    """Return `(matrix * scale).T`, contiguous. In torch's own copy, rows as long as B's collide in the cache."""
    if matrix.dtype == torch.float32 and _kernel_supports([matrix]):
        return bindings.transposed(matrix, scale)
    (rows, columns), height = matrix.shape, math.gcd(len(matrix), 16)
    strips = matrix.reshape(rows // height, height, columns).mT.contiguous()
    return strips.transpose(0, 1).reshape(columns, rows) * scale


def _is_batch(experts: Sequence[int], counts: Sequence[int], *stacks: Weights) -> bool:
    """Whether these are all experts of stacks on a GPU, each with as many rows, so that one batched product serves."""
    is_whole = all(isinstance(stack, Tensor) and not stack.is_cpu and len(stack) == len(experts) for stack in stacks)
    return is_whole and experts == range(len(experts)) and len(set(counts)) == 1 and counts[0] > 0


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
