"""LoRA factors, where PEFT puts them on a model, and their layouts on a layer's experts."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora as peft_lora
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from accelerate_kt.cli.export.base import StoredModel
from accelerate_kt.cli.export.files import MERGE_IN_PEFT, OTHER_BASE
from accelerate_kt.loading.layout import Layout
from accelerate_kt.utils.module_names import plain_name

_ADAPTER = "default"
# Any other setting must be off, so that one which a later PEFT adds is refused too.
_SUPPORTED_SETTINGS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out", "bias", "modules_to_save"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "ensure_weight_tying",
}
_IGNORED_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "eva_config"),
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PROJECTION_NAMINGS = (PROJECTIONS, ("w1", "w3", "w2"))
_CONTAINER = re.compile(r"((?:.+\.)?layers\.(\d+)\.(?:\w+\.)?experts)\.(gate_up_proj|0\.(?:gate_proj|w1)\.weight)")


class Lora(NamedTuple):
    """The LoRA factors of one parameter, which adds `scale * b @ a` to it. Grouped experts have a pair each."""

    a: Tensor  # [rank, in], or [experts, rank, in]
    b: Tensor  # [out, rank], or [experts, out, rank]
    scale: float = 1.0
    is_transposed: bool = False  # the parameter is [in, out]

    @classmethod
    def zero(cls, shape: torch.Size, is_transposed: bool = False) -> "Lora":
        """Return a LoRA of rank 0 for a parameter of this shape."""
        *stack, rows, columns = shape
        outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
        return cls(torch.zeros(*stack, 0, inputs), torch.zeros(*stack, outputs, 0), 1.0, is_transposed)

    @classmethod
    def unflattened(cls, a: Tensor, b: Tensor, experts: int, scale: float, is_transposed: bool) -> "Lora":
        """Unflatten PEFT's factors for grouped experts: `a` is [experts * rank, in], `b` is [out, rank * experts]."""
        return cls(a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1), scale, is_transposed)

    @property
    def rank(self) -> int:
        return self.b.shape[-1]

    def flattened(self) -> tuple[Tensor, Tensor]:
        """Return A and B as the two matrices that PEFT stores. This is the inverse of `unflattened`."""
        return (self.a, self.b) if self.a.ndim == 2 else (self.a.flatten(0, 1), self.b.permute(1, 2, 0).flatten(1))

    def rescaled(self, rank: int, scale: float) -> "Lora":
        """Express the same update with another scale, and padded with zeros to a higher rank."""
        b = self.b if scale == self.scale else self.b.float() * (self.scale / scale)
        a, b = F.pad(self.a, (0, 0, 0, rank - self.rank)), F.pad(b, (0, rank - self.rank))
        return Lora(a, b, scale, self.is_transposed)

    def select_outputs(self, rows: slice) -> "Lora":
        """Select some rows of the output, and drop the ranks that do not reach them."""
        b = self.b[..., rows, :]
        used = b.flatten(0, -2).any(0)
        return self._replace(a=self.a[..., used, :], b=b[..., used])

    def delta(self, rows: slice | EllipsisType) -> Tensor:
        """Compute what the LoRA adds to `parameter[rows]`, in fp32."""
        left, right = (self.a.mT, self.b.mT) if self.is_transposed else (self.b, self.a)
        return (left[rows].float() * self.scale) @ (right[rows] if right.ndim == 3 else right).float()


class Site(NamedTuple):
    """A parameter on which PEFT puts LoRA, with the keys and shapes of its factors in an adapter's file."""

    parameter: str
    keys: tuple[str, str]  # of A and B
    shapes: tuple[torch.Size, torch.Size]
    rank: int
    scale: float
    is_transposed: bool
    experts: int | None  # how many, if the parameter holds grouped experts

    def lora(self, a: Tensor, b: Tensor) -> Lora:
        if self.experts is None:
            return Lora(a, b, self.scale, self.is_transposed)
        return Lora.unflattened(a, b, self.experts, self.scale, self.is_transposed)


def require_plain_lora(config: dict[str, Any]) -> None:
    """Refuse a PEFT configuration whose effect is more than adding `scale * B @ A` to the base's weights."""
    if config.get("peft_type") != "LORA":
        raise ValueError(f"The adapter's `peft_type` is {config.get('peft_type')}, and not LORA. {MERGE_IN_PEFT}")
    if absent := [name for name in ("r", "lora_alpha") if not isinstance(config.get(name), int | float)]:
        raise ValueError(
            f"The adapter's configuration has no number for `{absent[0]}`. Restore the one it trained with."
        )
    for name, value in config.items():
        if name == "init_lora_weights" and value not in _INITS_THAT_KEEP_THE_BASE:
            raise ValueError(
                f"The adapter's `{name}` is {value!r}, which may have changed the base too. {MERGE_IN_PEFT}"
            )
        if value and name not in {*_SUPPORTED_SETTINGS, *_IGNORED_SETTINGS, "init_lora_weights"}:
            raise ValueError(f"The adapter sets `{name}`, and only plain LoRA can be exported. {MERGE_IN_PEFT}")


def sites_of(config: dict[str, Any], model: nn.Module, as_trained: bool = False) -> tuple[list[Site], list[str]]:
    """Return where a PEFT configuration puts LoRA on the model, and the tensor names of its `modules_to_save`.

    PEFT itself decides, by wrapping a copy of the model on the meta device.
    """
    settings = copy.deepcopy({name: value for name, value in config.items() if name in _SUPPORTED_SETTINGS})
    wrapped: Any = copy.deepcopy(model)
    if as_trained and config.get("target_parameters") and hasattr(wrapped, "config"):
        # PEFT has fitted these settings to the family's grouped experts already. A second time can double a rank.
        wrapped.config.model_type = ""
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):  # its advice is for training
            wrapped = inject_adapter_in_model(LoraConfig(**settings), wrapped, _ADAPTER)
    except (ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"PEFT cannot put this adapter on the base: {cause} {OTHER_BASE}") from error
    sites, saved = [], []
    for path, module in wrapped.named_modules():
        if isinstance(module, ModulesToSaveWrapper):
            saved += [f"{path}.{name}" for name in module.original_module.state_dict()]
        elif isinstance(module, peft_lora.LoraLayer):
            sites.append(_site(path, module))
    if isinstance(model, StoredModel) and (stacked := [site.parameter for site in sites if site.experts]):
        raise ValueError(f"Only the model's own code knows how LoRA lies on `{stacked[0]}`. {MERGE_IN_PEFT}")
    return sites, saved


def _site(path: str, layer: Any) -> Site:
    leaf, experts, is_transposed = "weight", None, getattr(layer, "fan_in_fan_out", False)
    factors: dict[str, Any]
    if isinstance(layer, peft_lora.Embedding):
        factors = {"lora_embedding_A": layer.lora_embedding_A, "lora_embedding_B": layer.lora_embedding_B}
        shapes, is_transposed = [factor[_ADAPTER].shape for factor in factors.values()], True
    elif isinstance(layer, peft_lora.Linear | peft_lora.ParamWrapper):
        factors = {"lora_A.weight": layer.lora_A, "lora_B.weight": layer.lora_B}
        shapes = [factor[_ADAPTER].weight.shape for factor in factors.values()]
    else:
        raise ValueError(f"LoRA on `{plain_name(path)}`, a {type(layer).__name__}, cannot be exported. {MERGE_IN_PEFT}")
    if isinstance(layer, peft_lora.ParamWrapper):
        leaf = layer.parameter_name
        if layer.get_param().ndim == 3:
            experts, is_transposed = layer.num_experts, not layer._did_swap_in_out_features
    a, b = (f"{path}.{suffix}" for suffix in factors)
    rank, scale = layer.r[_ADAPTER], layer.scaling[_ADAPTER]
    return Site(f"{plain_name(path)}.{leaf}", (a, b), (shapes[0], shapes[1]), rank, scale, is_transposed, experts)


@dataclass(frozen=True)
class GroupedLayer:
    """One layer's grouped experts, whose LoRA it converts to and from gate, up and down projections."""

    path: str
    layout: Layout

    @property
    def parameters(self) -> list[str]:
        return [f"{self.path}.gate_up_proj", f"{self.path}.down_proj"]

    def fused(self, loras: Mapping[str, Lora]) -> list[Lora]:
        """Return the LoRA of `gate_up_proj` and of `down_proj`, with rank 0 where there is none."""
        is_transposed = self._flag("is_transposed", False)
        return [loras.get(name) or Lora.zero(self.layout.state[name].shape, is_transposed) for name in self.parameters]

    def split(self, loras: Mapping[str, Lora]) -> tuple[Lora, Lora, Lora]:
        """Convert LoRA by parameter name to the three projections, cutting `gate_up_proj` in two."""
        gate_up, down = self.fused(loras)
        gate, up = self._halves(gate_up.b.shape[1])
        return gate_up.select_outputs(gate), gate_up.select_outputs(up), down

    def join(self, projections: Sequence[Lora]) -> dict[str, Lora]:
        """Convert the three projections to LoRA by parameter name. The ranks of gate and up add up."""
        gate, up, down = (lora._replace(is_transposed=self._flag("is_transposed", False)) for lora in projections)
        b = gate.b.new_zeros(len(gate.b), 2 * gate.b.shape[1], 2 * gate.rank)
        gate_rows, up_rows = self._halves(b.shape[1])
        b[:, gate_rows], b[:, up_rows] = F.pad(gate.b, (0, up.rank)), F.pad(up.b, (gate.rank, 0))
        return dict(zip(self.parameters, (gate._replace(a=torch.cat([gate.a, up.a], 1), b=b), down), strict=True))

    def _halves(self, outputs: int) -> tuple[slice, slice]:
        """Return the rows of the gate and of the up projection, which are concatenated or interleaved."""
        if self._flag("is_concatenated", True):
            return slice(outputs // 2), slice(outputs // 2, None)
        return slice(0, None, 2), slice(1, None, 2)

    def _flag(self, name: str, default: bool) -> bool:
        return getattr(self.layout.model.get_submodule(self.path), name, default)


@dataclass(frozen=True)
class ModuleListLayer:
    """One layer's ModuleList experts, whose LoRA it converts to and from gate, up and down projections."""

    path: str
    layout: Layout
    naming: tuple[str, ...]

    @property
    def parameters(self) -> list[str]:
        return [name for projection in self.naming for name in self._weights_of(projection)]

    def split(self, loras: Mapping[str, Lora]) -> tuple[Lora, Lora, Lora]:
        """Stack the experts' LoRA for each projection, padded to the highest rank."""

        def stacked(projection: str) -> Lora:
            each = [
                loras.get(name) or Lora.zero(self.layout.state[name].shape) for name in self._weights_of(projection)
            ]
            rank = max(lora.rank for lora in each)
            each = [lora.rescaled(rank, 1.0) for lora in each]
            return Lora(torch.stack([lora.a for lora in each]), torch.stack([lora.b for lora in each]))

        gate, up, down = map(stacked, self.naming)
        return gate, up, down

    def join(self, projections: Sequence[Lora]) -> dict[str, Lora]:
        """Unstack the three projections into LoRA by parameter name."""
        return {
            name: lora._replace(a=lora.a[expert], b=lora.b[expert])
            for projection, lora in zip(self.naming, projections, strict=True)
            for expert, name in enumerate(self._weights_of(projection))
        }

    def _weights_of(self, projection: str) -> list[str]:
        experts = sorted(filter(str.isdigit, self.layout.model.get_submodule(self.path)._modules), key=int)
        return [f"{self.path}.{expert}.{projection}.weight" for expert in experts]


def experts_by_layer(layout: Layout) -> dict[int, GroupedLayer | ModuleListLayer]:
    """Find gated experts by layer number. A number that occurs twice, as in an encoder and a decoder, is left out."""
    layers: dict[int, list[GroupedLayer | ModuleListLayer]] = defaultdict(list)
    for found in filter(None, map(_CONTAINER.fullmatch, layout.state)):
        path, number, first = found.groups()
        naming = next((naming for naming in PROJECTION_NAMINGS if first == f"0.{naming[0]}.weight"), None)
        experts = ModuleListLayer(path, layout, naming) if naming else GroupedLayer(path, layout)
        if all(name in layout.state for name in experts.parameters):
            layers[int(number)].append(experts)
    return {number: found[0] for number, found in layers.items() if len(found) == 1}
