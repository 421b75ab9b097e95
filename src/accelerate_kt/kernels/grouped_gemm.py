"""The two products that experts need, on any device. Rows are sorted: `counts[i]` of them belong to `experts[i]`."""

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
    """Rows for several products. torch's need a copy, which is better made once."""
    return Gather(source, order) if _is_compiled_for([source]) else source.index_select(0, order)


def grouped_gemm(
    terms: Sequence[Term], experts: Sequence[int], counts: Sequence[int], total: ScatterAdd | None = None
) -> Tensor:
    """The sum of `inputs @ stack[expert].T` over the terms, in the inputs' type. Or `total.sums`, with that added."""
    sources = [source_of(rows) for rows, _ in terms]
    if bindings.takes_rows_of(sources) and _is_compiled_for(sources, *(stack for _, stack in terms)):
        return bindings.grouped_gemm(terms, experts, counts, total)
    plain, results = [(copied(rows), stack) for rows, stack in terms], []
    for expert, span in zip(experts, spans(counts), strict=True):
        first, *others = ((inputs[span], upcast_expert(stack, expert, inputs.dtype).T) for inputs, stack in plain)
        results.append(functools.reduce(lambda result, pair: result.addmm_(*pair), others, torch.mm(*first)))
    result = torch.cat(results) if len(results) > 1 else results[0]
    return result if total is None else scatter_add(total, result, counts)


def scatter_add(total: ScatterAdd, values: Tensor, counts: Sequence[int]) -> Tensor:
    values = values.to(total.sums.dtype) if total.scales is None else values * total.scales
    # A GPU adds in any order, so there each expert adds by itself: its rows are all different.
    for span in spans([sum(counts)] if values.is_cpu else counts):
        total.sums.index_add_(0, total.order[span], values[span])
    return total.sums


def grouped_wgrad(left: Rows, right: Rows, experts: Sequence[int], counts: Sequence[int], result: Tensor) -> None:
    """Sets `result[expert]` to `left[its rows].T @ right[its rows]`."""
    if result.stride(2) != 1:
        left, right, result = right, left, result.mT
    is_direct = result.dtype == torch.float32 and result.is_contiguous()
    if is_direct and _is_compiled_for([source_of(left), source_of(right)]):
        bindings.grouped_wgrad(left, right, experts, counts, result)
        return
    left, right = copied(left), copied(right)
    for expert, span in zip(experts, spans(counts), strict=True):
        result[expert] = left[span].T @ right[span]


def spans(counts: Sequence[int]) -> list[slice]:
    return [slice(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


def upcast_expert(stack: Weights, expert: int, dtype: torch.dtype) -> Tensor:
    """One expert's matrix. Do not write into it."""
    if isinstance(stack, Tensor):
        return stack[expert].to(dtype)
    if bindings.takes(dtype, stack):
        return bindings.decode(stack, expert, dtype)
    if dtype != torch.float64 and bindings.takes(torch.float32, stack):
        return bindings.decode(stack, expert, torch.float32).to(dtype)
    return stack[expert : expert + 1].decoded(dtype)[0]


def upcast_experts(stack: Weights, dtype: torch.dtype) -> Tensor:
    """On the host, in little more memory than the result takes."""
    result = torch.empty(stack.shape, dtype=dtype, device="cpu")
    for expert, matrix in enumerate(result):
        matrix.copy_(upcast_expert(stack, expert, dtype))
    return result


def _is_compiled_for(inputs: Sequence[Tensor], *stacks: Weights) -> bool:
    is_plain = all(tensor.is_cpu and tensor.is_contiguous() for tensor in inputs)
    return is_plain and bindings.takes(inputs[0].dtype, *inputs, *stacks)
