"""Replicated parameters, which every rank holds whole: ignored modules, unshardable weights and host lookup tables.

FSDP2 neither averages their gradients nor casts them, so this module does.
"""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _take_tensors
from torch.distributed.utils import _apply_to_tensors
from torch.nn.utils import parameters_to_vector

from accelerate_kt.distributed.groups import expert_parallel_group
from accelerate_kt.moe.tables import host_tables
from accelerate_kt.patches.instances import AUTOCAST_FORWARD, SET_GRADIENT_SYNC
from accelerate_kt.patching.patch import Original
from accelerate_kt.utils.record import record_of, update_record

if TYPE_CHECKING:
    from accelerate_kt.fsdp2.units import ShardedModule


_BUCKET_BYTES = 2**26


def is_replica(parameter: Tensor) -> bool:
    """Return whether the parameter is replicated, with its gradient averaged by this module."""
    return record_of(parameter).get("is_replica", False)


def average_gradients(model: nn.Module, parameters: list[nn.Parameter], root: "ShardedModule") -> None:
    """All-reduce the gradients of these replicated parameters whenever the `root` unit reduces those of its shards."""
    reducer = _GradientReducer(parameters, root.set_requires_gradient_sync)
    SET_GRADIENT_SYNC.install(root, reducer.set_sync)
    model.register_forward_hook(reducer.hook_output)
    for parameter in parameters:
        update_record(parameter, is_replica=True)
        if parameter.requires_grad:  # for losses that do not come through the model's output
            parameter.register_post_accumulate_grad_hook(reducer.queue)


class _GradientReducer:
    """Averages gradients at the end of a backward pass, which every rank reaches whichever parameters it has used.

    Averaging what is already an average changes nothing, so gradients may accumulate with or without `no_sync`.
    """

    def __init__(self, parameters: list[nn.Parameter], set_fsdp_sync: Original) -> None:
        self._parameters, self._set_fsdp_sync = parameters, set_fsdp_sync
        self._syncs, self._is_queued = True, False

    def set_sync(self, requires_gradient_sync: bool, **options: bool) -> None:
        self._syncs = requires_gradient_sync
        self._set_fsdp_sync(requires_gradient_sync, **options)

    @torch.compiler.disable
    def hook_output(self, module: nn.Module, args: object, output: object) -> None:
        self._is_queued = False  # in case the last backward pass raised
        _apply_to_tensors(lambda tensor: tensor.register_hook(self.queue) if tensor.requires_grad else None, output)

    def queue(self, _: Tensor) -> None:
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
    """Run the model under autocast, as DDP does. Casting a module's inputs would miss a parent that reads a weight."""
    for module in model.modules():
        if module is model or hasattr(type(module), "generate"):  # which calls its own model, not the root
            AUTOCAST_FORWARD.install(module, torch.autocast(device.type, dtype)(module.forward))


def replicate_tables(model: nn.Module) -> None:
    """Broadcast rank 0's host lookup tables, and average their gradients over gloo. Every rank must call it."""
    for slot in host_tables(model).values():
        table, trains = slot.parameter, slot.parameter.requires_grad
        if table.is_meta:
            torch.utils.swap_tensors(table, nn.Parameter(torch.empty_like(table, device="cpu"), trains))
        dist.broadcast(table.detach(), 0, group=expert_parallel_group().group)
        update_record(table, is_replica=True)
        table.requires_grad_().register_hook(_averaged)  # it may be unfrozen later
        table.requires_grad_(trains)


def _averaged(grad: Tensor) -> Tensor:
    mean = grad / expert_parallel_group().size
    dist.all_reduce(mean, group=expert_parallel_group().group)
    return mean
