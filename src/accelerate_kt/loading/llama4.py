"""Stacking the experts of Llama 4's quantized checkpoints, which store each expert's linear layers apart.

Transformers has no conversion for them, since it builds other modules for such a checkpoint.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from accelerate_kt.loading.files import StoredTensor, Tensors
from accelerate_kt.quantization.base import QuantizedTensor, concatenate_rows

_FIRST = ".0.down_proj.weight"


def stacked(tensors: Tensors, model_type: object) -> Tensors:
    """Give a Llama 4 checkpoint the tensors [experts, in, out] of an unquantized one. Leave others as they are."""
    result = dict(tensors)
    modules = [key.removesuffix(_FIRST) for key in tensors if key.endswith(f".experts{_FIRST}")]
    for module in modules if model_type in ("llama4", "llama4_text") else ():
        count = next(index for index in itertools.count() if f"{module}.{index}.down_proj.weight" not in tensors)
        for parts in ("gate", "up"), ("down",):
            keys = [[f"{module}.{expert}.{part}_proj.weight" for part in parts] for expert in range(count)]
            if absent := [key for own in keys for key in own if key not in tensors]:
                raise ValueError(f"it lacks `{absent[0]}`")
            experts = tuple(_joined([result.pop(key) for key in own]) for own in keys)
            shape, dtype = torch.Size([count, *experts[0].shape]), experts[0].dtype
            result[f"{module}.{'_'.join(parts)}_proj"] = StoredTensor(
                shape, dtype, partial(_stack, experts), experts=experts
            )
    return result


def _joined(parts: Sequence[StoredTensor]) -> StoredTensor:
    """Join linear layers [out, in] into one matrix [in, out]."""

    def read() -> Tensor:
        return torch.cat([part.read() for part in parts]).T

    def read_quantized() -> QuantizedTensor:
        return concatenate_rows([part.read_quantized() for part in parts if part.read_quantized]).mT

    first, shape = parts[0], torch.Size([parts[0].shape[1], sum(part.shape[0] for part in parts)])
    if first.format and all(part.format is first.format for part in parts):
        return StoredTensor(shape, first.dtype, read, read_quantized, first.format)
    return StoredTensor(shape, first.dtype, read)


def _stack(experts: Sequence[StoredTensor]) -> Tensor:
    result = torch.empty(len(experts), *experts[0].shape, dtype=experts[0].dtype, device="cpu")
    for matrix, expert in zip(result, experts, strict=True):
        matrix.copy_(expert.read())
    return result
