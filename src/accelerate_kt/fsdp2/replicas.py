"""Parameters that FSDP2 leaves whole on every rank. It neither averages their gradients nor casts them, so we do.

Host lookup tables on several ranks. Each rank holds a whole one, and their gradients are averaged over gloo.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _take_tensors
from torch.distributed.utils import _apply_to_tensors
from torch.nn.utils import parameters_to_vector

from accelerate_kt.distributed.groups import expert_parallel_group
from accelerate_kt.moe.tables import host_tables

_MARK = "_kt_replica"
_BUCKET_BYTES = 2**26


def mark_replica(parameter: Tensor) -> None:
    setattr(parameter, _MARK, True)


def is_replica(parameter: Tensor) -> bool:
    return hasattr(parameter, _MARK)


class GradientAverage:
    """Averages at the end of a backward pass, when every rank arrives whichever parameters it has used.

    Averaging what is already an average changes nothing, so gradients may accumulate with or without `no_sync`.
    """

    def __init__(self, root: nn.Module, parameters: Iterable[nn.Parameter], syncing: nn.Module) -> None:
        self._parameters, self._syncs, self._is_queued = list(parameters), True, False
        self._set_sharded_sync = syncing.set_requires_gradient_sync
        vars(syncing)["set_requires_gradient_sync"] = self._set_sync
        root.register_forward_hook(self._watch_output)
        for parameter in self._parameters:
            mark_replica(parameter)
            if parameter.requires_grad:  # for losses that do not come through the root's output
                parameter.register_post_accumulate_grad_hook(self._queue)

    def _set_sync(self, requires_gradient_sync: bool, **options: Any) -> None:
        self._syncs = requires_gradient_sync
        self._set_sharded_sync(requires_gradient_sync, **options)  # type: ignore[operator]

    @torch.compiler.disable
    def _watch_output(self, module: nn.Module, args: Any, output: Any) -> None:
        self._is_queued = False  # in case the last backward pass raised
        _apply_to_tensors(lambda tensor: tensor.register_hook(self._queue) if tensor.requires_grad else None, output)

    def _queue(self, _: Tensor) -> None:
        if self._syncs and not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        self._is_queued = False
        if not (trained := [parameter for parameter in self._parameters if parameter.requires_grad]):
            return
        users = torch.tensor([p.grad is not None for p in trained], dtype=torch.int32, device=trained[0].device)
        dist.all_reduce(users)
        grads = []
        for parameter, count in zip(trained, users.tolist(), strict=True):
            if count:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                grads.append(parameter.grad)
        for bucket in _take_tensors(grads, _BUCKET_BYTES):
            total = parameters_to_vector(grad.contiguous() for grad in bucket).div_(dist.get_world_size())
            dist.all_reduce(total)
            for grad, mean in zip(bucket, total.split([grad.numel() for grad in bucket]), strict=True):
                grad.copy_(mean.view_as(grad))


def run_under_autocast(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """As under DDP. Casting at the edge of an ignored module would miss a parent that reads its weight."""
    for module in model.modules():
        if module is model or hasattr(type(module), "generate"):  # which calls its own model, not the root
            module.forward = torch.autocast(device.type, dtype)(module.forward)


def replicate_tables(model: nn.Module) -> None:
    """Give every rank the values of rank 0, and average gradients from now on. Collective."""
    for slot in host_tables(model).values():
        table, trains = slot.parameter, slot.parameter.requires_grad
        if table.is_meta:
            torch.utils.swap_tensors(table, nn.Parameter(torch.empty_like(table, device="cpu"), trains))
        dist.broadcast(table.detach(), 0, group=expert_parallel_group().group)
        mark_replica(table)
        table.requires_grad_().register_hook(_averaged)  # it may be unfrozen later
        table.requires_grad_(trains)


def _averaged(grad: Tensor) -> Tensor:
    mean = grad / expert_parallel_group().size
    dist.all_reduce(mean, group=expert_parallel_group().group)
    return mean
