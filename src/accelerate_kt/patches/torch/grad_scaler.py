"""Patches that make fp16 loss scaling safe for parameters on the host.

torch sends the scale and the overflow flag to each parameter's device without waiting. A GPU's kernels queue behind
that copy, but the CPU's run at once, and would read what the memory held before.
"""

import functools

import torch
from torch import Tensor
from torch.amp import grad_scaler
from torch.optim import Optimizer

from accelerate_kt.patches.instances import LOSS_SCALE_TO_HOST
from accelerate_kt.patching.patch import Original, apply_module, around


@functools.cache
def apply_patches() -> None:
    apply_module(__name__, aliases_in=grad_scaler.__name__)
    LOSS_SCALE_TO_HOST.install(_bring_scale_to_host)


@around(
    grad_scaler._MultiDeviceReplicator,
    "get",
    why="Host gradients would be unscaled before the scale has arrived from the GPU.",
    until="GradScaler waits for a copy to the CPU.",
)
def replicate(original: Original, self: grad_scaler._MultiDeviceReplicator, device: torch.device) -> Tensor:
    if device.type == "cpu":
        self.master = self.master.cpu()
    return original(self, device)


def _bring_scale_to_host(optimizer: Optimizer, *_: object) -> None:
    """Copy to the host the scale and the overflow flag that `GradScaler` leaves on a fused optimizer for a step."""
    for name in ("grad_scale", "found_inf"):
        value = vars(optimizer).get(name)
        if isinstance(value, Tensor) and any(p.is_cpu for group in optimizer.param_groups for p in group["params"]):
            setattr(optimizer, name, value.cpu())
