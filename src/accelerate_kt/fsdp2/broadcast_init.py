"""Starts every rank from rank 0's weights, as DDP does. FSDP2 alone would mix the shards of different models."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.kt_kernel.rank_local import is_rank_local, mark_rank_local
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.module_names import plain_name

_HINT = "If ranks are meant to differ there, name its parameters to `register_fsdp2_rank_local_parameters`."


class _TensorSpec(NamedTuple):
    names: list[str]  # several if it is tied
    shape: torch.Size
    dtype: torch.dtype
    is_parameter: bool


@contextmanager
def broadcasting_from_rank_0(
    accelerator: Accelerator, model: nn.Module, ignored: Collection[nn.Module], has_masters: bool
) -> Iterator[None]:
    """Give every rank rank 0's parameters and buffers, once the block has sharded them. Every rank must enter it.

    The other ranks shard uninitialized memory, and then receive their parts. With `has_masters`, trainable parameters
    arrive in fp32.
    """
    ranks = Ranks()
    if ranks.size == 1:
        yield
        return
    tensors = _tensors_of(model)
    own = _rank_local_in_ignored(model, ignored, accelerator.state.fsdp_plugin.cpu_ram_efficient_loading, ranks)
    mark_rank_local(tensors[name] for name in own if name in tensors)
    names: dict[Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        if is_plain(tensor) and not (tensor.is_meta or is_rank_local(tensor)):
            names.setdefault(tensor, []).append(name)
    specs = [
        _TensorSpec(
            tied, t.shape, torch.float32 if has_masters and t.requires_grad else t.dtype, isinstance(t, nn.Parameter)
        )
        for t, tied in names.items()
    ]
    specs = _shared_by_all_ranks(ranks.broadcast(specs), tensors, ranks)
    originals = [tensors[spec.names[0]].detach() if ranks.rank == 0 else None for spec in specs]
    staying = {parameter for module in ignored for parameter in module.parameters()}
    for spec in specs if ranks.rank else ():
        _allocate(model, spec, in_place=not spec.is_parameter or tensors[spec.names[0]] in staying)
    del tensors, names
    yield
    for spec in specs:
        _broadcast_into(getattr(*_locate(model, spec.names[0])), originals.pop(0), accelerator.device)


def is_plain(tensor: Tensor) -> bool:
    """Return whether a broadcast carries all of the tensor. A subclass, such as torchao's, has more state."""
    return type(tensor) in (nn.Parameter, Tensor)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _locate(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _shared_by_all_ranks(specs: list[_TensorSpec], tensors: dict[str, Tensor], ranks: Ranks) -> list[_TensorSpec]:
    """Drop the buffers that some rank has in another shape, such as caches, and refuse such parameters."""
    mismatched = [
        spec for spec in specs if any(getattr(tensors.get(n), "shape", None) != spec.shape for n in spec.names)
    ]
    for rank, theirs in enumerate(ranks.all_gather(mismatched)):
        for spec in theirs:
            if spec.is_parameter:
                raise ValueError(
                    f"Rank {rank} lacks rank 0's `{plain_name(spec.names[0])}`, or has it in another shape. Build one "
                    f"model on every rank. {_HINT}"
                )
        specs = [spec for spec in specs if spec not in theirs]
    return specs


def _allocate(model: nn.Module, spec: _TensorSpec, in_place: bool) -> None:
    """Give a tensor uninitialized memory with rank 0's shape and dtype.

    Not in place if sharding will replace it: another model may share the tensor, and would lose its values.
    """
    tensor = getattr(*_locate(model, spec.names[0]))
    empty = torch.empty(spec.shape, dtype=spec.dtype, device="cpu" if tensor.is_meta else tensor.device)
    if in_place and not tensor.is_meta:
        tensor.data = empty
    elif spec.is_parameter:
        tensor, old = nn.Parameter(empty, tensor.requires_grad), tensor
        vars(tensor).update(vars(old))
    else:
        tensor = empty
    for name in spec.names:
        setattr(*_locate(model, name), tensor)


@torch.no_grad()
def _broadcast_into(target: Tensor, original: Tensor | None, device: torch.device) -> None:
    if original is None:
        whole = torch.empty(target.shape, dtype=target.dtype, device=device)
    else:
        whole = original.to(device, target.dtype).contiguous()
    dist.broadcast(whole.view(-1).view(torch.uint8), 0)  # as bytes, which every backend can send
    if original is not None:
        return
    if isinstance(target, DTensor):
        part = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        target.to_local().copy_(part.to_local())
    else:
        target.copy_(whole)


def _rank_local_in_ignored(
    model: nn.Module, ignored: Iterable[nn.Module], only_rank_0_loads: bool, ranks: Ranks
) -> set[str]:
    """Return the names of the frozen tensors in ignored modules that differ by rank, and are left so."""
    tensors, may_differ = {}, set()
    paths = {module: path for path, module in model.named_modules()}
    for module in ignored:
        is_frozen = not any(parameter.requires_grad for parameter in module.parameters())
        for name, tensor in _tensors_of(module).items():
            name = f"{paths[module]}.{name}".lstrip(".")
            if not is_rank_local(tensor):
                tensors[name] = tensor
                is_routed = "expert" in name and "shared" not in name
                if not tensor.requires_grad and (is_routed or (is_frozen and not only_rank_0_loads)):
                    may_differ.add(name)
    if not any(ranks.all_gather(bool(tensors))):
        return set()
    first, *others = ranks.all_gather(
        {name: _fingerprint(tensor, only_rank_0_loads) for name, tensor in tensors.items()}
    )
    differing = [name for name in first if any(other.get(name) not in (None, first[name]) for other in others)]
    if own := [name for name in differing if name in may_differ]:
        announce(f"The frozen, ignored `{plain_name(own[0])}` differs between ranks, and each keeps its own values.")
    if copied := [name for name in differing if name not in may_differ]:
        name = plain_name(copied[0])
        announce(f"The ignored `{name}` differs between ranks, and all get rank 0's. {_HINT}")
    return set(own)


def _fingerprint(tensor: Tensor, may_be_placeholder: bool) -> tuple[torch.Size, int] | None:
    """Return the shape and a checksum, or None for Transformers' placeholder on a rank that loads nothing."""
    if tensor.is_meta:
        return None
    raw = tensor.data.cpu().contiguous().view(-1).view(torch.uint8)
    return None if may_be_placeholder and not raw.any() else (tensor.shape, zlib.crc32(raw.numpy().data))
