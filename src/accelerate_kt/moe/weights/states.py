"""Putting a rank's expert weights into the form in which they are kept, one expert at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accelerate_kt.kernels.grouped_gemm import upcast_expert
from accelerate_kt.moe.weights.lazy import storage_of
from accelerate_kt.moe.weights.storage import compact_storage, on_disk_storage, quantized_storage, storage_format
from accelerate_kt.quantization.base import Format, QuantizedTensor, Quantizer, Weights
from accelerate_kt.quantization.registry import ENCODABLE
from accelerate_kt.utils.digest import Parts, parts_at
from accelerate_kt.utils.host_memory import empty_on_host

StorageFormat = torch.dtype | Format
# kt-kernel's names for checkpoints that are quantized already. The engine keeps those as they are anyway.
_AS_PUBLISHED = ("fp8", "mxfp4", "rawint4")


class Stored(NamedTuple):
    weights: Weights  # [this rank's experts, rows, columns]
    digest_parts: Parts


def upcast(parameter: Tensor) -> None:
    """Make a downcast or quantized weight plain, in place and in the parameter's dtype. Leave any other as it is."""
    if storage := compact_storage(parameter):
        storage.materialize()
        storage_of(parameter)


def requested_format(name: str | None) -> StorageFormat | None:
    forms: dict[str, StorageFormat] = {"bf16": torch.bfloat16, **ENCODABLE}
    if name is None or (name := name.strip().lower()) in _AS_PUBLISHED:
        return None
    if name not in forms:
        raise ValueError(
            f"`kt_expert_weight_format` is {name!r}, but must be one of {', '.join(forms)}. Leave it out to keep "
            "experts as their checkpoint has them."
        )
    return forms[name]


def choose_format(parameter: nn.Parameter, chosen: StorageFormat | None, trains: bool) -> StorageFormat:
    """Unless the user chose one, the smallest that loses nothing."""
    if quantized_storage(parameter) or (compact_storage(parameter) and not trains):
        present = storage_format(parameter)
    elif (content := on_disk_storage(parameter)) and not trains:
        types = (content.source.dtype, *content.earlier_types, content.dtype)
        is_lossless = all(torch.promote_types(types[0], dtype) == dtype for dtype in types)
        present = content.source.format or (types[0] if is_lossless else content.dtype)
    else:
        present = parameter.dtype
    if trains and isinstance(chosen, torch.dtype):
        return parameter.dtype
    if chosen is None:
        return present
    return present if format_name(present) == format_name(chosen) else chosen


def format_name(form: StorageFormat) -> str:
    names = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}
    return form.name if isinstance(form, Format) else names[form]


def bytes_per_weight(form: StorageFormat) -> float:
    return form.bytes_per_weight if isinstance(form, Format) else form.itemsize


def matrix_reader(parameter: Any) -> Callable[[int], Tensor]:
    """Takes an expert's number among those that this rank has."""
    if content := on_disk_storage(parameter):
        return content.read
    if held := compact_storage(parameter):
        return functools.partial(upcast_expert, held.matrices, dtype=torch.float32)
    values = parameter.detach()
    values = values.to_local() if hasattr(values, "to_local") else values
    return values.reshape(-1, *values.shape[-2:]).__getitem__


@torch.no_grad()
def store(
    parameter: nn.Parameter, experts: range, form: StorageFormat, first: int, progress: Callable[[], Any]
) -> Stored:
    """`first` is the number, in the whole layer, of the parameter's expert 0."""
    read, content, shape = matrix_reader(parameter), on_disk_storage(parameter), parameter.shape
    parts: Parts = {}

    def converted(expert: int) -> Weights:
        if content and form is content.source.format:
            packed = content.source.packed(expert)
            values = upcast_expert(packed[None], 0, torch.float32).to(content.dtype)
        else:
            values = read(expert)
        start = (first + expert, 0, 0)[-len(shape) :]
        parts.update(parts_at(values[None] if len(shape) == 3 else values, start, shape))
        if isinstance(form, torch.dtype):
            return values
        if content and form is content.source.format:
            return packed
        assert isinstance(form, Quantizer)
        return form.encode(values)

    def room(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return empty_on_host((len(experts), *like.shape), dtype or like.dtype)

    stack: Weights | None = None
    for index, expert in enumerate(experts):
        matrix = converted(expert)
        if isinstance(matrix, QuantizedTensor):
            stack = matrix.map(room) if stack is None else stack
            assert isinstance(stack, QuantizedTensor)
            if matrix.scales.dtype != stack.scales.dtype:
                raise ValueError("The experts of one layer have scales of different types. Save them with one.")
            stack.values[index], stack.scales[index] = matrix.values, matrix.scales
        else:
            stack = room(matrix, form) if stack is None else stack  # type: ignore[arg-type]
            stack[index] = matrix  # type: ignore[index]
        progress()
    return Stored(_nothing(shape, form) if stack is None else stack, parts)


def _nothing(shape: torch.Size, form: StorageFormat) -> Weights:
    """For a rank that holds none of a layer's experts."""
    if isinstance(form, torch.dtype):
        return torch.empty(0, *shape[-2:], dtype=form, device="cpu")
    empty = torch.empty(0, shape[-2], shape[-1], dtype=torch.uint8, device="cpu")
    return QuantizedTensor(form, empty, empty, shape[-1], 1, 1)
