"""Rows that are picked from a tensor, or added to one, without a copy in between.

Calling the compiled kernel. It trusts its arguments, so the `takes` functions decide what may reach it.
"""

import array
import ctypes
import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accelerate_kt.kernels.build import has_bf16, library
from accelerate_kt.quantization.base import QuantizedTensor, Weights
from accelerate_kt.utils.host_memory import empty_on_host
from accelerate_kt.utils.write_tracking import read_address


class Gather(NamedTuple):
    """Stands for `source[order]`."""

    source: Tensor
    order: Tensor


class ScatterAdd(NamedTuple):
    """Row `i` of a product, times any `scales[i]`, is added to `sums[order[i]]`."""

    sums: Tensor
    order: Tensor
    scales: Tensor | None = None  # [rows, 1]


Rows = Tensor | Gather


def source_of(rows: Rows) -> Tensor:
    return rows.source if isinstance(rows, Gather) else rows


def copied(rows: Rows) -> Tensor:
    return rows.source.index_select(0, rows.order) if isinstance(rows, Gather) else rows


_ELEMENTS = (torch.float32, torch.bfloat16, torch.float16, "int8", "fp8", "int4", "fp4", torch.uint8)
_LANES = 16  # the most values that it decodes with one scale
_LONGEST_ROW = 2**17  # bytes
_thread = threading.local()


def takes(dtype: torch.dtype, *tensors: Weights) -> bool:
    is_known = dtype == torch.float32 or (dtype == torch.bfloat16 and has_bf16())
    return is_known and all(map(_is_readable, tensors)) and library() is not None


def _is_readable(stack: Weights) -> bool:
    if isinstance(stack, QuantizedTensor):
        has_whole_vectors = stack.width % _LANES == 0 or stack.width >= stack.columns
        is_packed = stack.values.stride(-1) == stack.scales.stride(-1) == 1
        is_known = stack.format.element in _ELEMENTS and stack.scales.dtype in _ELEMENTS
        return stack.values.is_cpu and is_known and has_whole_vectors and is_packed
    is_plain = type(stack) in (Tensor, torch.nn.Parameter) and stack.is_cpu and stack.numel() > 0
    return is_plain and stack.dtype in _ELEMENTS[:3] and 1 in stack.stride()[-2:]


def takes_rows_of(sources: Sequence[Tensor]) -> bool:
    """It reads bf16 in pairs, and with AMX at least 16 whole rows must fit a thread's room."""
    sizes = [source.shape[1] * source.itemsize for source in sources]
    return all(size % 4 == 0 for size in sizes) and sum(sizes) <= _LONGEST_ROW


def takes_for_swiglu(raised: Tensor) -> bool:
    return raised.is_contiguous() and raised.shape[1] % (2 * _LANES) == 0 and takes(raised.dtype, raised)


def grouped_gemm(
    terms: Sequence[tuple[Rows, Weights]], experts: Sequence[int], counts: Sequence[int], total: ScatterAdd | None
) -> Tensor:
    inputs, columns, fields = source_of(terms[0][0]), terms[0][1].shape[1], []
    for rows, stack in terms:
        assert stack.shape[1:] == (columns, source_of(rows).shape[1]) and max(experts) < stack.shape[0]
        sums_rows = stack.is_transposed if isinstance(stack, QuantizedTensor) else stack.stride(2) != 1
        fields += [*_rows(rows, inputs.dtype, counts), *_stack(stack.mT if sums_rows else stack), sums_rows]
    if total is None:
        result, places = inputs.new_empty(sum(counts), columns), [0, 0]
    else:
        result, places = (
            total.sums,
            [_each_row(total.order, torch.long, counts), _each_row(total.scales, torch.float32, counts)],
        )
        assert result.is_contiguous() and (result.dtype, result.shape[1]) == (torch.float32, columns)
    _call(
        "grouped_multiply",
        inputs.dtype,
        fields,
        len(terms),
        *_groups(experts, counts),
        [result.data_ptr(), columns, *places],
    )
    return result


def grouped_wgrad(left: Rows, right: Rows, experts: Sequence[int], counts: Sequence[int], result: Tensor) -> None:
    assert result.shape[1:] == (source_of(left).shape[1], source_of(right).shape[1]) and all(counts)
    assert max(experts) < result.shape[0] and result.is_contiguous() and result.dtype == torch.float32
    dtype = source_of(left).dtype
    _call(
        "grouped_outer",
        dtype,
        _rows(left, dtype, counts),
        _rows(right, dtype, counts),
        *_groups(experts, counts),
        result,
    )


def decode(stack: QuantizedTensor, expert: int, dtype: torch.dtype) -> Tensor:
    assert 0 <= expert < stack.shape[0]
    result = stack.values.new_empty(stack.values.shape[1], stack.columns, dtype=dtype)
    _call("decode_matrix", dtype, _stack(stack), expert, result)
    return result.T if stack.is_transposed else result


def swiglu(raised: Tensor) -> Tensor:
    result = raised.new_empty(len(raised), raised.shape[1] // 2)
    _call("gate_rows", raised.dtype, raised, result, *result.shape)
    return result


def swiglu_backward(raised: Tensor, scales: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `raised` and of `scales`, from that of `swiglu(raised) * scales`."""
    assert grad.is_contiguous() and (grad.shape, grad.dtype) == ((len(raised), raised.shape[1] // 2), raised.dtype)
    factors = _each_row(scales, torch.float32, [len(raised)])
    grad_raised, grad_scales = torch.empty_like(raised), scales.new_empty(len(raised))
    _call("gate_rows_backward", raised.dtype, raised, factors, grad, grad_raised, grad_scales, *grad.shape)
    return grad_raised, grad_scales


def _groups(experts: Sequence[int], counts: Sequence[int]) -> tuple[list[int], list[int], int]:
    return list(experts), [0, *itertools.accumulate(counts)], len(counts)


def _each_row(values: Tensor | None, dtype: torch.dtype, counts: Sequence[int]) -> int:
    assert values is None or (
        values.is_cpu and values.is_contiguous() and (values.dtype, values.numel()) == (dtype, sum(counts))
    )
    return 0 if values is None else values.data_ptr()


def _rows(rows: Rows, dtype: torch.dtype, counts: Sequence[int]) -> list[int]:
    """As a `Stack` of one matrix."""
    source, order = rows if isinstance(rows, Gather) else (rows, None)
    assert source.dtype == dtype and source.is_contiguous() and (order is not None or source.shape[0] == sum(counts))
    sizes = sum(counts), source.shape[1], 0, source.shape[1] * dtype.itemsize
    return [source.data_ptr(), 0, _ELEMENTS.index(dtype), 0, *sizes, 0, 0, 1, 1, _each_row(order, torch.long, counts)]


def _stack(stack: Weights) -> list[int]:
    """The fields of `Stack`, in decode.h."""
    if isinstance(stack, Tensor):
        return [
            read_address(stack),
            0,
            _ELEMENTS.index(stack.dtype),
            0,
            *stack.shape[1:],
            *_strides(stack),
            0,
            0,
            1,
            1,
            0,
        ]
    values, scales = stack.values, stack.scales
    elements = _ELEMENTS.index(stack.format.element), _ELEMENTS.index(scales.dtype)
    sizes = values.shape[1], stack.columns, *_strides(values), *_strides(scales), stack.height, stack.width
    return [read_address(values), read_address(scales), *elements, *sizes, 0]


def _strides(stack: Tensor) -> list[int]:
    return [stride * stack.itemsize for stride in stack.stride()[:2]]


def _call(name: str, dtype: torch.dtype, *arguments: Tensor | list[int] | int) -> None:
    kernel, threads = library(), torch.get_num_threads()
    assert kernel is not None
    if not hasattr(_thread, "rooms") or _thread.rooms.shape[0] < threads:
        _thread.rooms = empty_on_host((threads, kernel.room_size()), torch.uint8)
    getattr(kernel, name)(*map(_for_c, (dtype == torch.bfloat16, *arguments, _thread.rooms, threads)))


def _for_c(value: Tensor | list[int] | int) -> Any:
    if isinstance(value, list):
        return array.array("q", value).tobytes()
    return ctypes.c_void_p(value.data_ptr()) if isinstance(value, Tensor) else ctypes.c_int64(value)
