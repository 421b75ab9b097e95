"""Putting a rank's expert weights into the form in which they are kept, one expert at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accelerate_kt.digest import Parts, parts_at
from accelerate_kt.experts.contents import compact, form_of, quantised, unread
from accelerate_kt.formats.choice import ENCODABLE
from accelerate_kt.formats.format import Encodable, Format
from accelerate_kt.formats.matrices import Matrices, Weights
from accelerate_kt.gemm.grouped import widened
from accelerate_kt.host import empty_on_host

Form = torch.dtype | Format
# kt-kernel's names for checkpoints that are quantised already. The engine keeps those as they are anyway.
_AS_PUBLISHED = ("fp8", "mxfp4", "rawint4")


class Stored(NamedTuple):
    weights: Weights  # [this rank's experts, rows, columns]
    digest_parts: Parts


def chosen_form(name: str | None) -> Form | None:
    forms: dict[str, Form] = {"bf16": torch.bfloat16, **ENCODABLE}
    if name is None or (name := name.strip().lower()) in _AS_PUBLISHED:
        return None
    if name not in forms:
        raise ValueError(
            f"`kt_expert_weight_format` is {name!r}, but must be one of {', '.join(forms)}. Leave it out to keep "
            "experts as their checkpoint has them."
        )
    return forms[name]


def form_for(parameter: nn.Parameter, chosen: Form | None, trains: bool) -> Form:
    """Unless the user chose one, the smallest that loses nothing."""
    if quantised(parameter) or (compact(parameter) and not trains):
        present = form_of(parameter)
    elif (content := unread(parameter)) and not trains:
        types = (content.source.dtype, *content.earlier_types, content.dtype)
        is_lossless = all(torch.promote_types(types[0], dtype) == dtype for dtype in types)
        present = content.source.format or (types[0] if is_lossless else content.dtype)
    else:
        present = parameter.dtype
    if trains and isinstance(chosen, torch.dtype):
        return parameter.dtype
    if chosen is None:
        return present
    return present if name_of(present) == name_of(chosen) else chosen


def name_of(form: Form) -> str:
    names = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}
    return form.name if isinstance(form, Format) else names[form]


def bytes_per_weight(form: Form) -> float:
    return form.bytes_per_weight if isinstance(form, Format) else form.itemsize


def matrix_reader(parameter: Any) -> Callable[[int], Tensor]:
    """Takes an expert's number among those that this rank has."""
    if content := unread(parameter):
        return content.read
    if held := compact(parameter):
        return functools.partial(widened, held.matrices, dtype=torch.float32)
    values = parameter.detach()
    values = values.to_local() if hasattr(values, "to_local") else values
    return values.reshape(-1, *values.shape[-2:]).__getitem__


@torch.no_grad()
def store(parameter: nn.Parameter, experts: range, form: Form, first: int, progress: Callable[[], Any]) -> Stored:
    """`first` is the number, in the whole layer, of the parameter's expert 0."""
    read, content, shape = matrix_reader(parameter), unread(parameter), parameter.shape
    parts: Parts = {}

    def converted(expert: int) -> Weights:
        if content and form is content.source.format:
            packed = content.source.packed(expert)
            values = widened(packed[None], 0, torch.float32).to(content.dtype)
        else:
            values = read(expert)
        start = (first + expert, 0, 0)[-len(shape) :]
        parts.update(parts_at(values[None] if len(shape) == 3 else values, start, shape))
        if isinstance(form, torch.dtype):
            return values
        if content and form is content.source.format:
            return packed
        assert isinstance(form, Encodable)
        return form.encode(values)

    def room(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return empty_on_host((len(experts), *like.shape), dtype or like.dtype)

    stack: Weights | None = None
    for index, expert in enumerate(experts):
        matrix = converted(expert)
        if isinstance(matrix, Matrices):
            stack = matrix.map(room) if stack is None else stack
            assert isinstance(stack, Matrices)
            if matrix.scales.dtype != stack.scales.dtype:
                raise ValueError("The experts of one layer have scales of different types. Save them with one.")
            stack.values[index], stack.scales[index] = matrix.values, matrix.scales
        else:
            stack = room(matrix, form) if stack is None else stack  # type: ignore[arg-type]
            stack[index] = matrix  # type: ignore[index]
        progress()
    return Stored(_nothing(shape, form) if stack is None else stack, parts)


def _nothing(shape: torch.Size, form: Form) -> Weights:
    """For a rank that holds none of a layer's experts."""
    if isinstance(form, torch.dtype):
        return torch.empty(0, *shape[-2:], dtype=form, device="cpu")
    empty = torch.empty(0, shape[-2], shape[-1], dtype=torch.uint8, device="cpu")
    return Matrices(form, empty, empty, shape[-1], 1, 1)
