"""Tells which of a model's modules run on the engine. It is light to import, so that any patch can ask."""

from typing import TYPE_CHECKING

from torch import nn

from accelerate_kt.utils.record import record_of

if TYPE_CHECKING:
    from accelerate_kt.moe.layers.base import ExpertLayer


def hosted_layers(model: nn.Module) -> list["ExpertLayer"]:
    """Return the model's expert layers that the engine has taken over, in the order of its modules."""
    return [layer for module in model.modules() if (layer := record_of(module).get("expert_layer")) is not None]


def has_split_experts(model: nn.Module) -> bool:
    """Whether the model's experts have been sharded between ranks."""
    return any(layer.ranks is not None for layer in hosted_layers(model))
