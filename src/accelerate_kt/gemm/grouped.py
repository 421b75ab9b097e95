"""The two products that experts need, on any device. Rows are sorted: `counts[i]` of them belong to `experts[i]`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from accelerate_kt.formats.matrices import Weights
from accelerate_kt.gemm import compiled

Term = tuple[Tensor, Weights]  # [rows, in] and [experts, out, in]


def multiply(terms: Sequence[Term], experts: Sequence[int], counts: Sequence[int]) -> Tensor:
    """The sum of `inputs @ stack[expert].T` over the terms, in the inputs' type or a wider one."""
    dtype = terms[0][0].dtype
    # The kernel takes bf16 in pairs.
    is_paired = all(inputs.shape[1] * inputs.itemsize % 4 == 0 for inputs, _ in terms)
    if is_paired and _is_compiled_for(dtype, *(part for term in terms for part in term)):
        return compiled.multiply(terms, experts, counts)
    results = []
    for expert, *pieces in zip(experts, *(inputs.split(list(counts)) for inputs, _ in terms), strict=True):
        first, *others = (
            (piece, widened(stack, expert, dtype).T) for piece, (_, stack) in zip(pieces, terms, strict=True)
        )
        results.append(functools.reduce(lambda total, pair: total.addmm_(*pair), others, torch.mm(*first)))
    return torch.cat(results) if len(results) > 1 else results[0]


def outer(left: Tensor, right: Tensor, experts: Sequence[int], counts: Sequence[int], result: Tensor) -> None:
    """Sets `result[expert]` to `left[its rows].T @ right[its rows]`."""
    if result.stride(2) != 1:
        left, right, result = right, left, result.mT
    if result.dtype == torch.float32 and result.is_contiguous() and _is_compiled_for(left.dtype, left, right):
        compiled.outer(left, right, experts, counts, result)
        return
    for expert, first, second in zip(experts, left.split(list(counts)), right.split(list(counts)), strict=True):
        result[expert] = first.T @ second


def widened(stack: Weights, expert: int, dtype: torch.dtype) -> Tensor:
    """One expert's matrix. Do not write into it."""
    if isinstance(stack, Tensor):
        return stack[expert].to(dtype)
    if compiled.takes(dtype, stack):
        return compiled.decode(stack, expert, dtype)
    if dtype != torch.float64 and compiled.takes(torch.float32, stack):
        return compiled.decode(stack, expert, torch.float32).to(dtype)
    return stack[expert : expert + 1].decoded(dtype)[0]


def _is_compiled_for(dtype: torch.dtype, *tensors: Weights) -> bool:
    return not (dtype == torch.bfloat16 and _has_amx()) and compiled.takes(dtype, *tensors)


@functools.cache
def _has_amx() -> bool:
    """Only oneDNN reaches its matrix units, which are several times faster than any vector code."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()
