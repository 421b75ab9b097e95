"""Reading one expert of a parameter, from however many tensors the checkpoint stores it in."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.kernels.grouped_gemm import upcast_expert
from accelerate_kt.loading.files import Stored
from accelerate_kt.loading.layout import Layout, Part
from accelerate_kt.quantization.base import Format, QuantizedTensor, concatenate_rows

Piece = tuple[Stored, int | None, Part]  # with the expert's place in the stored tensor, if that has several


class FileSource:
    """See `experts.contents.Source`."""

    def __init__(self, layout: Layout, name: str, kind: Format | None) -> None:
        """Raises a `ValueError` if the files do not hold all of the parameter, expert by expert."""
        self._shape = layout.state[name].shape[-2:]
        self._pieces = _pieces(layout, name)
        pieces = [piece for pieces in self._pieces.values() for piece in pieces]
        self.dtype = functools.reduce(torch.promote_types, {stored.dtype for stored, _, _ in pieces})
        self.format = kind if all(self._is_whole_rows(pieces) for pieces in self._pieces.values()) else None

    def __deepcopy__(self, memo: Any) -> "FileSource":
        return self

    def read(self, expert: int) -> Tensor:
        result = torch.empty(self._shape, dtype=self.dtype, device="cpu")
        for stored, index, part in self._pieces[expert]:
            if stored.matrices is None:
                values = stored.read() if index is None else stored.read()[index]
            else:
                values = upcast_expert(
                    stored.matrices()[None if index is None else slice(None)], index or 0, self.dtype
                )
            if part.rows is ...:  # it is stored just as the model has it
                return values
            result.view(-1)[part.positions] = values.flatten()[part.stored_positions].to(self.dtype)
        return result

    def packed(self, expert: int) -> QuantizedTensor:
        stacks = [(stored.matrices(), index) for stored, index, _ in self._pieces[expert] if stored.matrices]
        parts = [stack if index is None else stack[index] for stack, index in stacks]
        if len(parts) > 1 and any(part.is_transposed for part in parts):
            raise ValueError("Transposed quantized weights cannot be joined. Set `kt_expert_weight_format` to bf16.")
        return concatenate_rows(parts)

    def _is_whole_rows(self, pieces: list[Piece]) -> bool:
        """Whether each is quantized, and goes into the matrix as it is, below the one before."""
        end = 0
        for stored, _, part in pieces:
            size = stored.shape[-2:].numel()
            spans = [
                (part.stored_positions, range(size), size),
                (part.positions, range(end, end + size), self._shape.numel()),
            ]
            if not all(isinstance(span, slice) and range(total)[span] == whole for span, whole, total in spans):
                return False
            if stored.matrices is None or stored.shape[-1] != self._shape[-1]:
                return False
            end += size
        return True


def _pieces(layout: Layout, name: str) -> dict[int, list[Piece]]:
    shape, tensors = layout.state[name].shape, layout.base.tensors
    experts = range(shape[:-2].numel())
    if key := layout.stored_name(name):
        layout.require_shape(name, tensors[key].shape, shape)
        return {
            expert: [(tensors[key], expert if len(shape) == 3 else None, Part(name, ..., ...))] for expert in experts
        }
    pieces = defaultdict(list)
    for key in layout.keys_of(name):
        for part in layout.parts(key):
            if part.parameter == name and isinstance(part.rows, slice):
                index = part.stored_rows.start if isinstance(part.stored_rows, slice) else None
                pieces[part.rows.start].append((tensors[key], index, part))
    if set(pieces) != set(experts):
        raise ValueError(f"The files of {layout.base.name} do not hold each of the {len(experts)} experts of `{name}`.")
    return {
        expert: sorted(found, key=lambda p: getattr(p[2].positions, "start", 0)) for expert, found in pieces.items()
    }
