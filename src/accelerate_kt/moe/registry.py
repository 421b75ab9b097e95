"""Which parts of a model run on the engine. Light to import, so that any patch can ask."""

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from accelerate_kt.moe.layers.base import ExpertLayer

# The layer lives on its module, so it follows the model through wrapping, unwrapping and copying.
_ATTRIBUTE = "_kt_expert_layer"


def register(layer: "ExpertLayer") -> None:
    vars(layer.module)[_ATTRIBUTE] = layer


def hosted_layers(model: nn.Module) -> list["ExpertLayer"]:
    return [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]


def has_split_experts(model: nn.Module) -> bool:
    return any(layer.ranks is not None for layer in hosted_layers(model))
