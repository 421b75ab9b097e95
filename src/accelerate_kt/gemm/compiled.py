"""Calling the compiled kernel. It trusts its arguments, so the `takes` functions decide what may reach it."""

import ctypes
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.formats.matrices import Matrices, Weights
from accelerate_kt.gemm.build import has_bf16, library

_ELEMENTS = (torch.float32, torch.bfloat16, torch.float16, "int8", "fp8", "int4", "fp4", torch.uint8)
_LANES = 16  # the most values that it decodes with one scale
_thread = threading.local()


def takes(dtype: torch.dtype, *tensors: Weights) -> bool:
    is_known = dtype == torch.float32 or (dtype == torch.bfloat16 and has_bf16())
    return is_known and all(map(_is_readable, tensors)) and library() is not None


def _is_readable(stack: Weights) -> bool:
    if isinstance(stack, Matrices):
        has_whole_vectors = stack.width % _LANES == 0 or stack.width >= stack.columns
        is_packed = stack.values.stride(-1) == stack.scales.stride(-1) == 1
        is_known = stack.format.element in _ELEMENTS and stack.scales.dtype in _ELEMENTS
        return stack.values.is_cpu and is_known and has_whole_vectors and is_packed
    is_plain = type(stack) in (Tensor, torch.nn.Parameter) and stack.is_cpu and stack.numel() > 0
    return is_plain and stack.dtype in _ELEMENTS[:3] and 1 in stack.stride()[-2:]


def multiply(terms: Sequence[tuple[Tensor, Weights]], experts: Sequence[int], counts: Sequence[int]) -> Tensor:
    terms = [(inputs.contiguous(), stack) for inputs, stack in terms]
    (inputs, stack), fields = terms[0], []
    result = inputs.new_empty(len(inputs), stack.shape[1], dtype=torch.float32)
    for inputs, stack in terms:
        assert (len(inputs), *stack.shape[1:]) == (sum(counts), result.shape[1], inputs.shape[1])
        assert max(experts) < stack.shape[0] and inputs.shape[1] * inputs.itemsize % 4 == 0
        sums_rows = stack.is_transposed if isinstance(stack, Matrices) else stack.stride(2) != 1
        fields += [inputs.data_ptr(), inputs.shape[1] * inputs.itemsize, sums_rows]
        fields += _stack(stack.mT if sums_rows else stack)
    arguments = fields, len(terms), *_groups(experts, counts), result, result.shape[1]
    _call("grouped_multiply", inputs.dtype, *arguments)
    return result


def outer(left: Tensor, right: Tensor, experts: Sequence[int], counts: Sequence[int], result: Tensor) -> None:
    left, right = left.contiguous(), right.contiguous()
    assert result.shape[1:] == (left.shape[1], right.shape[1]) and len(left) == len(right) == sum(counts)
    assert max(experts) < len(result) and result.is_contiguous() and result.dtype == torch.float32
    _call("grouped_outer", left.dtype, _stack(left[None]), _stack(right[None]), *_groups(experts, counts), result)


def decode(stack: Matrices, expert: int, dtype: torch.dtype) -> Tensor:
    assert 0 <= expert < stack.shape[0]
    result = stack.values.new_empty(stack.values.shape[1], stack.columns, dtype=dtype)
    _call("decode_matrix", dtype, _stack(stack), expert, result)
    return result.T if stack.is_transposed else result


def _groups(experts: Sequence[int], counts: Sequence[int]) -> tuple[list[int], list[int], int]:
    return list(experts), [0, *itertools.accumulate(counts)], len(counts)


def _stack(stack: Weights) -> list[int]:
    """The fields of `Stack`, in decode.h."""
    if isinstance(stack, Tensor):
        return [stack.data_ptr(), 0, _ELEMENTS.index(stack.dtype), 0, *stack.shape[1:], *_strides(stack), 0, 0, 1, 1]
    values, scales = stack.values, stack.scales
    elements = _ELEMENTS.index(stack.format.element), _ELEMENTS.index(scales.dtype)
    sizes = values.shape[1], stack.columns, *_strides(values), *_strides(scales), stack.height, stack.width
    return [values.data_ptr(), scales.data_ptr(), *elements, *sizes]


def _strides(stack: Tensor) -> list[int]:
    return [stride * stack.itemsize for stride in stack.stride()[:2]]


def _call(name: str, dtype: torch.dtype, *arguments: Tensor | list[int] | int) -> None:
    kernel, threads = library(), torch.get_num_threads()
    assert kernel is not None
    if len(getattr(_thread, "rooms", ())) < threads:
        _thread.rooms = torch.empty(threads, kernel.room_size(), dtype=torch.uint8, device="cpu")
    getattr(kernel, name)(*map(_for_c, (dtype == torch.bfloat16, *arguments, _thread.rooms, threads)))


def _for_c(value: Tensor | list[int] | int) -> Any:
    if isinstance(value, list):
        return (ctypes.c_int64 * len(value))(*value)
    return ctypes.c_void_p(value.data_ptr()) if isinstance(value, Tensor) else ctypes.c_int64(value)
