"""Patches for `AcceleratedOptimizer`."""

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState
from torch.amp import GradScaler
from torch.optim import Optimizer

from accelerate_kt.patching.patch import Original, around


@around(
    AcceleratedOptimizer,
    "__init__",
    why="State that exists before `prepare` would all pass through the GPU, that of host experts too.",
    until="Upstream moves each parameter's state to that parameter's device.",
)
def init(
    original: Original,
    self: AcceleratedOptimizer,
    optimizer: Optimizer,
    device_placement: bool = True,
    scaler: GradScaler | None = None,
) -> None:
    if not device_placement or AcceleratorState().kt_config is None:
        return original(self, optimizer, device_placement, scaler)
    original(self, optimizer, False, scaler)
    self.device_placement = True
    return optimizer.load_state_dict(optimizer.state_dict())  # which puts state where its parameter is
