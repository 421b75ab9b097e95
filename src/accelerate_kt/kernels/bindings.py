"""Calling the C++ kernel. It trusts its arguments, so the `supports` functions decide what may reach it."""

import array
import ctypes
import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_kt.kernels.build import has_bf16, library
from accelerate_kt.quantization.base import QuantizedTensor, Weights
from accelerate_kt.utils.host_memory import empty_on_host, recycled_on_host, temporary_on_host
from accelerate_kt.utils.write_tracking import read_address

# As in C++. The last two are scales only.
_ELEMENTS = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    "int8",
    "fp8",
    "int4",
    "fp4",
    "nl4",
    torch.uint8,
    "scaled fp8",
)
_LANES = 16  # the most values that the kernel dequantizes with one scale
_LONGEST_ROW = 2**17  # bytes


class Gather(NamedTuple):
    """The rows `source[order]`, which the kernel reads without a copy in between."""

    source: Tensor  # [tokens, columns]
    order: Tensor  # [rows]


class Rounds(NamedTuple):
    """A product's rows without its padding, in rounds that hold no token twice. A GPU adds one round at a time."""

    rows: Tensor
    token_ids: Tensor
    sizes: list[int]


class ScatterAdd(NamedTuple):
    """Where a product goes: its row `i`, times `scales[i]` if there are any, is added to `sums[order[i]]`."""

    sums: Tensor  # [tokens, columns]
    order: Tensor  # [rows]
    scales: Tensor | None = None  # [rows, 1]
    rounds: Rounds | None = None  # on a GPU


Rows = Tensor | Gather


def source_of(rows: Rows) -> Tensor:
    """Return the tensor that the rows are in, for its dtype, device and columns."""
    return rows.source if isinstance(rows, Gather) else rows


def copied(rows: Rows) -> Tensor:
    """Return the rows as a tensor, [rows, columns], which for a `Gather` takes a copy."""
    return rows.source.index_select(0, rows.order) if isinstance(rows, Gather) else rows


def supports(dtype: torch.dtype, *tensors: Weights) -> bool:
    """Whether the kernel is built, can compute in `dtype`, and can read these tensors."""
    is_known = dtype == torch.float32 or (dtype == torch.bfloat16 and has_bf16())
    return is_known and all(map(_is_readable, tensors)) and library() is not None


def supports_inputs(sources: Sequence[Tensor]) -> bool:
    """Whether a grouped GEMM's inputs suit: bf16 is read in pairs, and with AMX 16 rows must fit a thread's scratch."""
    sizes = [source.shape[1] * source.itemsize for source in sources]
    return all(size % 4 == 0 for size in sizes) and sum(sizes) <= _LONGEST_ROW


def supports_swiglu(gate_up: Tensor) -> bool:
    """Whether `swiglu` and `swiglu_backward` can take this [rows, 2 * intermediate]."""
    return gate_up.is_contiguous() and gate_up.shape[1] % (2 * _LANES) == 0 and supports(gate_up.dtype, gate_up)


def _is_readable(stack: Weights) -> bool:
    if isinstance(stack, QuantizedTensor):
        has_whole_vectors = stack.block_columns % _LANES == 0 or stack.block_columns >= stack.columns
        is_packed = stack.values.stride(-1) == stack.scales.stride(-1) == 1
        is_known = stack.format.element in _ELEMENTS and stack.scales.dtype in _ELEMENTS
        return stack.values.is_cpu and is_known and has_whole_vectors and is_packed
    is_plain = type(stack) in (Tensor, torch.nn.Parameter) and stack.is_cpu and stack.numel() > 0
    return is_plain and stack.dtype in _ELEMENTS[:3] and 1 in stack.stride()[-2:]


def grouped_gemm(
    terms: Sequence[tuple[Rows, Weights]], experts: Sequence[int], counts: Sequence[int], into: ScatterAdd | None
) -> Tensor:
    """Run `grouped_gemm.grouped_gemm` in the kernel."""
    inputs, columns, fields = source_of(terms[0][0]), terms[0][1].shape[1], []
    for rows, stack in terms:
        assert stack.shape[1:] == (columns, source_of(rows).shape[1]) and max(experts) < stack.shape[0]
        sums_rows = stack.is_transposed if isinstance(stack, QuantizedTensor) else stack.stride(2) != 1
        fields += [*_rows(rows, inputs.dtype, counts), *_stack(stack.mT if sums_rows else stack), sums_rows]
    if into is None:
        result, order, scales, parked = empty_on_host((sum(counts), columns), inputs.dtype), 0, 0, 0
    else:
        result = into.sums
        order, scales = _per_row(into.order, torch.long, counts), _per_row(into.scales, torch.float32, counts)
        assert result.is_contiguous() and (result.dtype, result.shape[1]) == (torch.float32, columns)
        if _thread.parked is None or _thread.parked.numel() < sum(counts) * columns:
            _thread.parked = empty_on_host([2 * sum(counts) * columns], torch.float32)
        parked = _thread.parked.data_ptr()
    output = [result.data_ptr(), columns, order, scales, result.shape[0], parked]
    _call("grouped_gemm", inputs.dtype, fields, len(terms), *_groups(experts, counts), output)
    return result


def grouped_wgrad(left: Rows, right: Rows, experts: Sequence[int], counts: Sequence[int], result: Tensor) -> None:
    """Run `grouped_gemm.grouped_wgrad` in the kernel."""
    assert result.shape[1:] == (source_of(left).shape[1], source_of(right).shape[1]) and all(counts)
    assert max(experts) < result.shape[0] and result.stride(2) == 1 and result.dtype in _ELEMENTS[:2]
    dtype = source_of(left).dtype
    operands = _rows(left, dtype, counts), _rows(right, dtype, counts)
    output = result, result.dtype == torch.bfloat16, list(result.stride())
    _call("grouped_wgrad", dtype, *operands, *_groups(experts, counts), *output)


def transposed(matrix: Tensor, scale: float) -> Tensor:
    """Return `(matrix * scale).T`, contiguous, for a contiguous matrix in fp32."""
    assert matrix.is_contiguous() and matrix.dtype == torch.float32
    result = recycled_on_host(matrix.shape[::-1], matrix.dtype)
    _call("transposed", matrix.dtype, read_address(matrix), result, *matrix.shape, float(scale))
    return result


def add_low_rank(inputs: Rows, a: Tensor, b: Tensor, scale: float, experts: list[int], into: ScatterAdd) -> None:
    """Add `inputs[i] @ a[e].T @ b[e] * scale` to `into`, for `e = experts[i]`. They are fp32 [experts, rank, ...]."""
    source, sums, counts = source_of(inputs), into.sums, [len(experts)]
    assert a.dtype == b.dtype == sums.dtype == torch.float32 and a.is_cpu and b.is_cpu and sums.is_contiguous()
    assert (a.shape[:2], a.shape[2], b.shape[2]) == (b.shape[:2], source.shape[1], sums.shape[1])
    assert max(experts) < a.shape[0]
    factors = [read_address(a), *a.stride(), a.shape[2], read_address(b), *b.stride(), b.shape[2]]
    output = _per_row(into.scales, torch.float32, counts), _per_row(into.order, torch.long, counts), sums
    _call(
        "low_rank",
        source.dtype,
        _rows(inputs, source.dtype, counts),
        factors,
        a.shape[1],
        float(scale),
        experts,
        *output,
    )


def dequantize(stack: QuantizedTensor, expert: int, dtype: torch.dtype) -> Tensor:
    """Return one expert's [rows, columns] in `dtype`."""
    assert 0 <= expert < stack.shape[0]
    result = stack.values.new_empty(stack.values.shape[1], stack.columns, dtype=dtype)
    _call("dequantize", dtype, _stack(stack), expert, result)
    return result.T if stack.is_transposed else result


def swiglu(gate_up: Tensor) -> Tensor:
    """Return `silu(gate) * up` as [rows, intermediate], from [rows, 2 * intermediate]."""
    result = temporary_on_host((gate_up.shape[0], gate_up.shape[1] // 2), gate_up.dtype)
    _call("swiglu", gate_up.dtype, gate_up, result, *result.shape)
    return result


def swiglu_backward(gate_up: Tensor, scales: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gate_up` and of `scales` (as [rows]), from that of `swiglu(gate_up) * scales`."""
    assert grad.is_contiguous() and (grad.shape, grad.dtype) == ((len(gate_up), gate_up.shape[1] // 2), gate_up.dtype)
    factors = _per_row(scales, torch.float32, [len(gate_up)])
    grad_gate_up, grad_scales = temporary_on_host(gate_up.shape, gate_up.dtype), scales.new_empty(len(gate_up))
    _call("swiglu_backward", gate_up.dtype, gate_up, factors, grad, grad_gate_up, grad_scales, *grad.shape)
    return grad_gate_up, grad_scales


def adamw_step(
    weights: Tensor, grads: Tensor, ratios: Tensor, roots: Tensor, scales: Tensor, adam: Sequence[float], seed: int
) -> None:
    """Run `adamw.adamw_step` in the kernel."""
    (experts, size), tensors = weights.shape, (weights, grads, ratios, roots, scales)
    assert [each.shape for each in tensors] == [*[weights.shape] * 4, (experts, -(-size // 256), 2)]
    assert [each.dtype for each in tensors] == [torch.bfloat16, torch.bfloat16, torch.int8, torch.uint8, torch.bfloat16]
    assert all(each.is_cpu and each.is_contiguous() for each in tensors)
    factors = torch.tensor(adam, dtype=torch.float32, device="cpu")
    _call("adamw_step", weights.dtype, *tensors, experts, size, seed, factors)


def add_stochastically(sums: Tensor, terms: Tensor, seed: int) -> None:
    """Run `adamw.add_stochastically` in the kernel."""
    assert all(t.is_contiguous() and (t.shape, t.dtype) == (sums.shape, torch.bfloat16) for t in (sums, terms))
    _call("add_stochastically", sums.dtype, sums, terms, *sums.shape, seed)


def _groups(experts: Sequence[int], counts: Sequence[int]) -> tuple[list[int], list[int], int]:
    return list(experts), [0, *itertools.accumulate(counts)], len(counts)


def _per_row(values: Tensor | None, dtype: torch.dtype, counts: Sequence[int]) -> int:
    """Return the address of a tensor with one value for each row, or a null pointer."""
    if values is None:
        return 0
    assert values.is_cpu and values.is_contiguous() and (values.dtype, values.numel()) == (dtype, sum(counts))
    return values.data_ptr()


def _rows(rows: Rows, dtype: torch.dtype, counts: Sequence[int]) -> list[int]:
    """Describe input rows by the fields of a C++ `Stack` of one matrix."""
    source, order = rows if isinstance(rows, Gather) else (rows, None)
    assert source.dtype == dtype and source.is_contiguous() and (order is not None or source.shape[0] == sum(counts))
    sizes = sum(counts), source.shape[1], 0, source.shape[1] * dtype.itemsize
    return [source.data_ptr(), 0, _ELEMENTS.index(dtype), 0, *sizes, 0, 0, 1, 1, _per_row(order, torch.long, counts)]


def _stack(stack: Weights) -> list[int]:
    """Describe [experts, rows, columns] by the fields of a C++ `Stack`, which is in dequantize.h."""
    if isinstance(stack, Tensor):
        element = _ELEMENTS.index(stack.dtype)
        return [read_address(stack), 0, element, 0, *stack.shape[1:], *_strides(stack), 0, 0, 1, 1, 0]
    values, scales = stack.values, stack.scales
    elements = _ELEMENTS.index(stack.format.element), _ELEMENTS.index(stack.format.scale_element or scales.dtype)
    sizes = values.shape[1], stack.columns, *_strides(values), *_strides(scales), stack.block_rows, stack.block_columns
    return [read_address(values), read_address(scales), *elements, *sizes, 0]


def _strides(stack: Tensor) -> list[int]:
    return [stride * stack.itemsize for stride in stack.stride()[:2]]


class _PerThread(threading.local):
    scratch: Tensor | None = None  # uint8 [the kernel's threads, the size of a C++ `Scratch`]
    parked: Tensor | None = None  # see the C++ `Result`. With few threads, its pages are hardly ever touched.


_thread = _PerThread()


def _call(name: str, dtype: torch.dtype, *arguments: Tensor | list[int] | float) -> None:
    kernel, threads = library(), torch.get_num_threads()
    assert kernel is not None
    if _thread.scratch is None or _thread.scratch.shape[0] < threads:
        _thread.scratch = empty_on_host((threads, kernel.scratch_size()), torch.uint8)
    getattr(kernel, name)(*map(_to_c, (dtype == torch.bfloat16, *arguments, _thread.scratch, threads)))


def _to_c(value: Tensor | list[int] | float) -> bytes | ctypes.c_void_p | ctypes.c_int64 | ctypes.c_float:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, list):
        return array.array("q", value).tobytes()
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_void_p(value.data_ptr())
