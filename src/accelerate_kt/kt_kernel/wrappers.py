"""kt_kernel.wrappers"""

from typing import Any

from torch import Tensor, nn


def kernel_wrappers(model: nn.Module) -> list[nn.Module]:
    """The layers that transformers-kt and kt-kernel have wrapped already."""
    return [module for module in model.modules() if getattr(module, "_is_kt_moe_wrapper", False)]


def kernel_tensors(model: nn.Module) -> list[Tensor]:
    """Those of the experts inside these layers. Only rank 0's values count, since kt-kernel computes there."""
    experts = [wrapper.get_submodule(str(wrapper._experts_attr)) for wrapper in kernel_wrappers(model)]
    return [tensor for module in experts for tensor in (*module.parameters(), *module.buffers())]


def bypasses_device_map(accelerator: Any, model: nn.Module) -> bool:
    return getattr(accelerator.state.kt_config, "bypass_device_map_check", False) and bool(kernel_wrappers(model))
