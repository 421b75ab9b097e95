"""Moves a pass's tensors between the host and a GPU in one pinned copy. Only a copy to the host waits for the GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.utils.timing import Span

CPU = torch.device("cpu")
PINNING_DEVICES = ("cuda", "xpu")


def transfer(device: torch.device, *tensors: Tensor, meanwhile: Callable[[], object] | None = None) -> Sequence[Tensor]:
    """Return the tensors on `device`. Their gradients come back in one copy too.

    If they are copied, `meanwhile` runs before the host waits for that, so the GPU works on while the host computes.
    """
    if not (moving := [tensor for tensor in tensors if tensor.device != device]):
        return tensors
    ends = {device.type, *(tensor.device.type for tensor in moving)}
    if len({tensor.device for tensor in moving}) > 1 or "cpu" not in ends or ends.isdisjoint(PINNING_DEVICES):
        return [tensor.to(device) for tensor in tensors]
    copy = _Copy(device, moving)
    if meanwhile is not None:
        meanwhile()
    arrived = iter(_Arrival.apply(copy, *moving))
    return [tensor if tensor.device == device else next(arrived) for tensor in tensors]


class _Copy:
    """A copy of some tensors' bytes that is under way."""

    def __init__(self, device: torch.device, tensors: Sequence[Tensor]) -> None:
        self._specs = [(tensor.shape, tensor.dtype) for tensor in tensors]
        self._order = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)  # so all stay aligned
        self._done = None
        with Span("transfer", "copies"):
            dense = [tensors[index].detach().contiguous() for index in self._order]
            parts = [each.as_strided([each.numel()], [1]).view(torch.uint8) for each in dense]
            self._sizes = [len(part) for part in parts]
            pinned = torch.empty(sum(self._sizes), dtype=torch.uint8, device=CPU, pin_memory=True)
            if device == CPU:
                self._bytes = pinned.copy_(torch.cat(parts) if len(parts) > 1 else parts[0], non_blocking=True)
                self._done = torch.get_device_module(source := parts[0].device).current_stream(source).record_event()
            else:  # torch reuses a pinned block only once the copies from it have finished
                self._bytes = torch.cat(parts, out=pinned).to(device, non_blocking=True)

    def finish(self, is_kept: bool) -> list[Tensor]:
        """Return the copies. Those that are kept on the host leave the pinned memory, which is scarce."""
        with Span("transfer", "copies"):
            if self._done is not None:
                self._done.synchronize()
            parts = dict(zip(self._order, self._bytes.split(self._sizes), strict=True))
            views = [parts[index].view(dtype).view(shape) for index, (shape, dtype) in enumerate(self._specs)]
            return [view.clone() if is_kept and view.is_cpu else view.detach() for view in views]


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copy: _Copy, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.source, arrived = tensors[0].device, copy.finish(is_kept=True)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(new for new, old in zip(arrived, tensors, strict=True) if not old.requires_grad))
        return tuple(arrived)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [grad for grad in grads if grad is not None]
        arrived = iter(_Copy(ctx.source, present).finish(is_kept=False) if present else ())
        return None, *(None if grad is None else next(arrived) for grad in grads)
