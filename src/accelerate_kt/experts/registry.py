"""Which parts of a model run on the engine. Light to import, so that any patch can ask."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from accelerate_kt.experts.layer import ExpertLayer

# The layer lives on its module, so it follows the model through wrapping, unwrapping and copying.
_ATTRIBUTE = "_kt_expert_layer"


def register(layer: "ExpertLayer") -> None:
    vars(layer.module)[_ATTRIBUTE] = layer


def hosted_layers(model: nn.Module) -> list["ExpertLayer"]:
    return [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]


def has_split_experts(model: nn.Module) -> bool:
    return any(layer.ranks is not None for layer in hosted_layers(model))


def kernel_wrappers(model: nn.Module) -> list[nn.Module]:
    """The layers that transformers-kt and kt-kernel have wrapped already."""
    return [module for module in model.modules() if getattr(module, "_is_kt_moe_wrapper", False)]


def kernel_tensors(model: nn.Module) -> list[Tensor]:
    """Those of the experts inside these layers. Only rank 0's values count, since kt-kernel computes there."""
    experts = [wrapper.get_submodule(str(wrapper._experts_attr)) for wrapper in kernel_wrappers(model)]
    return [tensor for module in experts for tensor in (*module.parameters(), *module.buffers())]
