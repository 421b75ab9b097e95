"""Scattering tensors from rank 0, and gathering them there, however they are sharded.

A parameter of grouped experts, like a dense one under FSDP2, is a DTensor. A parameter of one `ModuleList` expert is a
plain tensor on the rank that owns the expert, and an empty one on the others. Anything else is whole on every rank.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from accelerate_kt.distributed.groups import ExpertParallelGroup, Ranks
from accelerate_kt.moe.weights.lazy import as_shard
from accelerate_kt.moe.weights.storage import dequantized, like_shard
from accelerate_kt.utils.record import record_of, update_record

Key = TypeVar("Key")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, and any other tensor itself."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def owner_of(parameter: object) -> int | None:
    """Return the rank that holds a parameter of a `ModuleList` expert, and None for anything else."""
    return record_of(parameter).get("owner") if isinstance(parameter, Tensor) else None


def owned_by(parameter: nn.Parameter, owner: int | None) -> nn.Parameter:
    """Record a parameter's owner, if it has one, and return the parameter."""
    if owner is not None:
        update_record(parameter, owner=owner)
    return parameter


def split_parameter(parameter: nn.Parameter, owner: int | None, ranks: ExpertParallelGroup) -> nn.Parameter:
    """Scatter rank 0's values into a new parameter: whole to `owner`, or cut along dim 0. All ranks must call it."""
    if owner is None:
        parts = ranks.parts(len(parameter))
        values = _send_rows(parameter.detach(), parts, ranks)
        return nn.Parameter(as_shard(values, parameter.shape, ranks), parameter.requires_grad)
    parts = [range(len(parameter) if rank == owner else 0) for rank in range(ranks.size)]
    return owned_by(nn.Parameter(_send_rows(parameter.detach(), parts, ranks), parameter.requires_grad), owner)


def _send_rows(whole: Tensor, parts: list[range], ranks: ExpertParallelGroup) -> Tensor:
    values = torch.empty(len(parts[ranks.rank]), *whole.shape[1:], dtype=whole.dtype, device="cpu")
    if ranks.rank == 0:
        values.copy_(whole[parts[0].start : parts[0].stop])
        for rank, part in enumerate(parts):
            if rank and part:
                dist.send(whole[part.start : part.stop].contiguous(), rank, group=ranks.group)
    elif len(values):
        dist.recv(values, 0, group=ranks.group)
    return values


def fill_from_main(target: Tensor, whole: Tensor | None, owner: int | None, ranks: Ranks) -> None:
    """Copy this rank's part of rank 0's `whole` into `target`. All ranks must call it."""
    if owner is not None:
        _fill_owned(target, whole, owner, ranks)
        return
    if whole is None:
        whole = torch.empty(target.shape, dtype=target.dtype, device="cpu")
    source = whole.to(target.dtype).contiguous()
    if isinstance(target, DTensor):
        local(target).copy_(local(distribute_tensor(source, target.device_mesh, target.placements)))
    else:
        if ranks.size > 1:
            source = source.to(ranks.device)
            dist.broadcast(source, 0, group=ranks.group)
        target.copy_(source)


def _fill_owned(target: Tensor, whole: Tensor | None, owner: int, ranks: Ranks) -> None:
    if whole is not None and owner == 0:
        target.copy_(whole)
    elif whole is not None:
        dist.send(whole.to(target.dtype).contiguous(), owner, group=ranks.group)
    elif ranks.rank == owner:
        dist.recv(target, 0, group=ranks.group)


def each_on_main(held: Mapping[Key, Any], ranks: Ranks) -> Iterator[tuple[list[Key], Any]]:
    """Gather the values one at a time, and yield each on rank 0: whole, on the CPU, and with all of its keys.

    Every rank must exhaust the iterator. An entry that rank 0 lacks comes from the rank that has it.
    """
    keys_by_value = defaultdict(list)
    for key, value in held.items():
        keys_by_value[id(value)].append(key)
    for keys in keys_by_value.values():
        whole: Any = dequantized(held[keys[0]])
        if isinstance(whole, DTensor):  # FSDP2 may have offloaded it from its mesh's device
            whole = _full_tensor(cast(DTensor, whole.detach().to(whole.device_mesh.device_type)))
        if ranks.rank == 0:
            yield keys, whole.detach().cpu() if isinstance(whole, Tensor) else whole
    keys_by_rank = ranks.all_gather(list(held))
    known = set(keys_by_rank[0])
    for rank in range(1, ranks.size):
        for key in [key for key in keys_by_rank[rank] if key not in known]:
            known.add(key)
            if ranks.rank == rank:
                value = dequantized(held[key])
                dist.send_object_list([value.cpu() if isinstance(value, Tensor) else value], 0, group=ranks.group)
            elif ranks.rank == 0:
                box: list[Any] = [None]
                dist.recv_object_list(box, rank, group=ranks.group)
                yield [key], box[0].detach() if isinstance(box[0], Tensor) else box[0]


def _full_tensor(tensor: DTensor) -> Tensor:
    if tensor.itemsize > 1:
        return tensor.full_tensor()
    as_bytes = like_shard(tensor.to_local().view(torch.uint8), tensor)  # gloo cannot send FP8
    return cast(DTensor, as_bytes).full_tensor().view(tensor.dtype)
