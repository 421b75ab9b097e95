"""Host lookup tables on several ranks. Each rank holds a whole one, and their gradients are averaged over gloo."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.experts.tables import host_tables
from accelerate_kt.fsdp2.replicas import mark_replica


def replicate_tables(model: nn.Module) -> None:
    """Give every rank the values of rank 0, and average gradients from now on. Collective."""
    for slot in host_tables(model).values():
        table, trains = slot.parameter, slot.parameter.requires_grad
        if table.is_meta:
            torch.utils.swap_tensors(table, nn.Parameter(torch.empty_like(table, device="cpu"), trains))
        dist.broadcast(table.detach(), 0, group=host_ranks().group)
        mark_replica(table)
        table.requires_grad_().register_hook(_averaged)  # it may be unfrozen later
        table.requires_grad_(trains)


def _averaged(grad: Tensor) -> Tensor:
    mean = grad / host_ranks().size
    dist.all_reduce(mean, group=host_ranks().group)
    return mean
