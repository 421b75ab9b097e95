"""What an adapter's configuration means for a model. PEFT itself says, by wrapping a copy that has no weights."""

import copy
import warnings
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from accelerate_kt.cli.export.lora import Lora
from accelerate_kt.cli.export.messages import MERGE_IN_PEFT, OTHER_BASE
from accelerate_kt.cli.export.outline import AsStored
from accelerate_kt.utils.module_names import plain_name

_NAME = "default"
# Any other setting must be off, so that one which a later PEFT adds is refused too.
_HONOURED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out", "bias", "modules_to_save"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "ensure_weight_tying",
}
_WITHOUT_EFFECT = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "eva_config"),
}
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class Site(NamedTuple):
    """A place where PEFT puts LoRA."""

    parameter: str
    keys: tuple[str, str]  # of A and B
    shapes: tuple[torch.Size, torch.Size]
    rank: int
    scale: float
    is_transposed: bool
    experts: int | None

    def lora(self, a: Tensor, b: Tensor) -> Lora:
        if self.experts is None:
            return Lora(a, b, self.scale, self.is_transposed)
        return Lora.unflattened(a, b, self.experts, self.scale, self.is_transposed)


def require_plain_lora(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"The adapter's `peft_type` is {config.get('peft_type')}, and not LORA. {MERGE_IN_PEFT}")
    if absent := [name for name in ("r", "lora_alpha") if not isinstance(config.get(name), int | float)]:
        raise ValueError(
            f"The adapter's configuration has no number for `{absent[0]}`. Restore the one it trained with."
        )
    for name, value in config.items():
        if name == "init_lora_weights" and value not in _STARTS_THAT_KEEP_THE_BASE:
            raise ValueError(
                f"The adapter's `{name}` is {value!r}, which may have changed the base too. {MERGE_IN_PEFT}"
            )
        if value and name not in {*_HONOURED, *_WITHOUT_EFFECT, "init_lora_weights"}:
            raise ValueError(f"The adapter sets `{name}`, and only plain LoRA can be exported. {MERGE_IN_PEFT}")


def sites_of(config: dict[str, Any], model: nn.Module, as_trained: bool = False) -> tuple[list[Site], list[str]]:
    """Also the tensors of `modules_to_save`."""
    settings = copy.deepcopy({name: value for name, value in config.items() if name in _HONOURED})
    wrapped: Any = copy.deepcopy(model)
    if as_trained and config.get("target_parameters") and hasattr(wrapped, "config"):
        # PEFT has fitted these settings to the family's stacked experts already. A second time can double a rank.
        wrapped.config.model_type = ""
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):  # its advice is for training
            wrapped = inject_adapter_in_model(LoraConfig(**settings), wrapped, _NAME)
    except (ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"PEFT cannot put this adapter on the base: {cause} {OTHER_BASE}") from error
    sites, saved = [], []
    for path, module in wrapped.named_modules():
        if isinstance(module, ModulesToSaveWrapper):
            saved += [f"{path}.{name}" for name in module.original_module.state_dict()]
        elif isinstance(module, lora.LoraLayer):
            sites.append(_site(path, module))
    if isinstance(model, AsStored) and (stacked := [site.parameter for site in sites if site.experts]):
        raise ValueError(f"Only the model's own code knows how LoRA lies on `{stacked[0]}`. {MERGE_IN_PEFT}")
    return sites, saved


def _site(path: str, layer: Any) -> Site:
    leaf, experts, is_transposed = "weight", None, getattr(layer, "fan_in_fan_out", False)
    factors: dict[str, Any]
    if isinstance(layer, lora.Embedding):
        factors = {"lora_embedding_A": layer.lora_embedding_A, "lora_embedding_B": layer.lora_embedding_B}
        shapes, is_transposed = [factor[_NAME].shape for factor in factors.values()], True
    elif isinstance(layer, lora.Linear | lora.ParamWrapper):
        factors = {"lora_A.weight": layer.lora_A, "lora_B.weight": layer.lora_B}
        shapes = [factor[_NAME].weight.shape for factor in factors.values()]
    else:
        raise ValueError(f"LoRA on `{plain_name(path)}`, a {type(layer).__name__}, cannot be exported. {MERGE_IN_PEFT}")
    if isinstance(layer, lora.ParamWrapper):
        leaf = layer.parameter_name
        if layer.get_param().ndim == 3:
            experts, is_transposed = layer.num_experts, not layer._did_swap_in_out_features
    a, b = (f"{path}.{suffix}" for suffix in factors)
    rank, scale = layer.r[_NAME], layer.scaling[_NAME]
    return Site(f"{plain_name(path)}.{leaf}", (a, b), (shapes[0], shapes[1]), rank, scale, is_transposed, experts)
