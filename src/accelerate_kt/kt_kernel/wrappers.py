"""Recognizes the MoE layers that transformers-kt and kt-kernel have wrapped, and leaves their placement to them."""

from contextlib import AbstractContextManager

from accelerate import Accelerator
from accelerate.utils import patch_environment
from torch import Tensor, nn

from accelerate_kt.moe.registry import hosted_layers


def kernel_wrappers(model: nn.Module) -> list[nn.Module]:
    """Return the model's wrapped layers. Our engine leaves a model that has any alone."""
    return [module for module in model.modules() if getattr(module, "_is_kt_moe_wrapper", False)]


def kernel_tensors(model: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers of the wrapped experts. kt-kernel computes on rank 0, with only its values."""
    experts = [wrapper.get_submodule(str(wrapper._experts_attr)) for wrapper in kernel_wrappers(model)]
    return [tensor for module in experts for tensor in (*module.parameters(), *module.buffers())]


def allowing_device_map(accelerator: Accelerator, model: nn.Module) -> AbstractContextManager[None]:
    """Switch off the check for a `device_map` inside the block, for a wrapped model with `bypass_device_map_check`."""
    bypasses = getattr(accelerator.state.kt_config, "bypass_device_map_check", False) and kernel_wrappers(model)
    return patch_environment(**({"ACCELERATE_BYPASS_DEVICE_MAP": "true"} if bypasses else {}))


def device_placement_for(accelerator: Accelerator, model: nn.Module, requested: bool | None) -> bool | None:
    """Return `requested`, or False for a wrapped model with `skip_device_placement`."""
    return False if kernel_wrappers(model) and accelerator.state.kt_config.skip_device_placement else requested


def is_moe(model: nn.Module) -> bool:
    """Return whether the model has experts that run on the host, by our engine or by kt-kernel."""
    return bool(hosted_layers(model) or kernel_wrappers(model))
