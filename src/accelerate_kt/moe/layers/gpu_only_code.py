"""Runs activations on the host when a library has replaced them with code that needs a GPU."""

import os
from collections.abc import Callable
from types import MethodType

import torch
from accelerate.state import PartialState
from torch import Tensor, nn

# How torch's dispatcher, Triton and hand-written checks refuse a CPU tensor.
REFUSALS = (RuntimeError, ValueError, AssertionError)


def gpu_device() -> torch.device | None:
    """Return this process's GPU or None, also before an `Accelerator` has been made."""
    device = PartialState._shared_state.get("device")
    if device is None and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    return None if device is None or device.type == "cpu" else device


def drop_hub_kernels(module: nn.Module) -> None:
    """Give the activations inside `module` their class's forward back, where a Hub kernel computes the same.

    Transformers puts the kernels in at loading, and again at each change between `train()` and `eval()`.
    """
    for part in module.modules():
        is_replaced = hasattr(type(part), "kernel_layer_name") and isinstance(vars(part).get("forward"), MethodType)
        if is_replaced and not part.state_dict() and _is_same_function_for_a_gpu(part):
            del part.forward


def _is_same_function_for_a_gpu(activation: nn.Module) -> bool:
    if (device := gpu_device()) is None:
        return False
    sizes = torch.logspace(-3, 9, 256, dtype=torch.float32, device="cpu")  # wide enough to reach any clamp
    values = torch.stack([sizes, -sizes])
    with torch.no_grad():
        try:
            theirs = activation.forward(values.to(device)).cpu()
            own = type(activation).forward(activation, values)
        except (TypeError, *REFUSALS):  # it is no function of one tensor
            return False
    return theirs.shape == own.shape and torch.allclose(theirs, own, rtol=1e-4, atol=1e-5)


def on_any_device(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap `function`, so that a host tensor that it refuses goes to the GPU, and the result comes back."""

    def run(values: Tensor) -> Tensor:
        try:
            return function(values)
        except REFUSALS:
            if not values.is_cpu or (device := gpu_device()) is None:
                raise
        return function(values.to(device)).cpu()

    return run
