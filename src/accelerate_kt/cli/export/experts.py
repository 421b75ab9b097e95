"""A layer's experts as servers and kt-kernel see them: LoRA on a gate, an up and a down projection of each."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from accelerate_kt.cli.export.lora import Lora
from accelerate_kt.loading.layout import Layout

ROLES = ("gate_proj", "up_proj", "down_proj")
SPELLINGS = (ROLES, ("w1", "w3", "w2"))
Projections = tuple[Lora, Lora, Lora]  # in the order of the roles, each for all experts
_CONTAINER = re.compile(r"((?:.+\.)?layers\.(\d+)\.(?:\w+\.)?experts)\.(gate_up_proj|0\.(?:gate_proj|w1)\.weight)")


@dataclass(frozen=True)
class Stacked:
    path: str
    layout: Layout

    @property
    def parameters(self) -> list[str]:
        return [f"{self.path}.gate_up_proj", f"{self.path}.down_proj"]

    def whole(self, loras: Mapping[str, Lora]) -> list[Lora]:
        """For each of the two parameters."""
        is_transposed = self._flag("is_transposed", False)
        return [loras.get(name) or Lora.zero(self.layout.state[name].shape, is_transposed) for name in self.parameters]

    def split(self, loras: Mapping[str, Lora]) -> Projections:
        gate_up, down = self.whole(loras)
        gate, up = self._halves(gate_up.b.shape[1])
        return gate_up.outputs(gate), gate_up.outputs(up), down

    def join(self, projections: Projections) -> dict[str, Lora]:
        gate, up, down = (lora._replace(is_transposed=self._flag("is_transposed", False)) for lora in projections)
        b = gate.b.new_zeros(len(gate.b), 2 * gate.b.shape[1], 2 * gate.rank)
        gate_rows, up_rows = self._halves(b.shape[1])
        b[:, gate_rows], b[:, up_rows] = F.pad(gate.b, (0, up.rank)), F.pad(up.b, (gate.rank, 0))
        return dict(zip(self.parameters, (gate._replace(a=torch.cat([gate.a, up.a], 1), b=b), down), strict=True))

    def _halves(self, outputs: int) -> tuple[slice, slice]:
        if self._flag("is_concatenated", True):
            return slice(outputs // 2), slice(outputs // 2, None)
        return slice(0, None, 2), slice(1, None, 2)

    def _flag(self, name: str, default: bool) -> bool:
        return getattr(self.layout.model.get_submodule(self.path), name, default)


@dataclass(frozen=True)
class Listed:
    path: str
    layout: Layout
    spelling: tuple[str, ...]

    @property
    def parameters(self) -> list[str]:
        return [name for role in self.spelling for name in self._of(role)]

    def split(self, loras: Mapping[str, Lora]) -> Projections:
        def stacked(role: str) -> Lora:
            each = [loras.get(name) or Lora.zero(self.layout.state[name].shape) for name in self._of(role)]
            rank = max(lora.rank for lora in each)
            each = [lora.fitted(rank, 1.0) for lora in each]
            return Lora(torch.stack([lora.a for lora in each]), torch.stack([lora.b for lora in each]))

        gate, up, down = map(stacked, self.spelling)
        return gate, up, down

    def join(self, projections: Projections) -> dict[str, Lora]:
        return {
            name: lora._replace(a=lora.a[expert], b=lora.b[expert])
            for role, lora in zip(self.spelling, projections, strict=True)
            for expert, name in enumerate(self._of(role))
        }

    def _of(self, role: str) -> list[str]:
        experts = sorted(filter(str.isdigit, self.layout.model.get_submodule(self.path)._modules), key=int)
        return [f"{self.path}.{expert}.{role}.weight" for expert in experts]


def experts_by_layer(layout: Layout) -> dict[int, Stacked | Listed]:
    """Leaves out a layer whose number is ambiguous, as with an encoder and a decoder."""
    layers: dict[int, list[Stacked | Listed]] = defaultdict(list)
    for found in filter(None, map(_CONTAINER.fullmatch, layout.state)):
        path, number, first = found.groups()
        spelling = next((spelling for spelling in SPELLINGS if first == f"0.{spelling[0]}.weight"), None)
        experts = Listed(path, layout, spelling) if spelling else Stacked(path, layout)
        if all(name in layout.state for name in experts.parameters):
            layers[int(number)].append(experts)
    return {number: found[0] for number, found in layers.items() if len(found) == 1}
