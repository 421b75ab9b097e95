"""Starting every rank from rank 0's weights, as DDP does. FSDP2 alone would mix the shards of different models."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.kt_kernel.rank_local import is_rank_local, mark_rank_local
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.module_names import plain_name

_REGISTER = "If ranks are meant to differ there, name its parameters to `register_fsdp2_rank_local_parameters`."


class _Spec(NamedTuple):
    names: list[str]  # several if it is tied
    shape: torch.Size
    dtype: torch.dtype
    is_parameter: bool


@contextmanager
def broadcasting_from_rank_0(
    accelerator: Any, model: nn.Module, ignored: Collection[nn.Module], has_masters: bool
) -> Iterator[None]:
    """Around sharding. Other ranks shard memory that they never touch, and then get their parts. Collective."""
    ranks = Ranks()
    if ranks.size == 1:
        yield
        return
    held = _tensors_of(model)
    own = _own_in_ignored(model, ignored, accelerator.state.fsdp_plugin.cpu_ram_efficient_loading, ranks)
    mark_rank_local(held[name] for name in own if name in held)
    names: dict[Tensor, list[str]] = {}
    for name, tensor in held.items():
        if is_plain(tensor) and not (tensor.is_meta or is_rank_local(tensor)):
            names.setdefault(tensor, []).append(name)
    specs = [
        _Spec(tied, t.shape, torch.float32 if has_masters and t.requires_grad else t.dtype, isinstance(t, nn.Parameter))
        for t, tied in names.items()
    ]
    specs = _agreed(ranks.broadcast(specs), held, ranks)
    originals = [held[spec.names[0]].detach() if ranks.rank == 0 else None for spec in specs]
    staying = {parameter for module in ignored for parameter in module.parameters()}
    for spec in specs if ranks.rank else ():
        _make_room(model, spec, in_place=not spec.is_parameter or held[spec.names[0]] in staying)
    del held, names
    yield
    for spec in specs:
        _fill(getattr(*_place(model, spec.names[0])), originals.pop(0), accelerator.device)


def is_plain(tensor: Tensor) -> bool:
    """A subclass, such as torchao's, has state that a broadcast would not carry."""
    return type(tensor) in (nn.Parameter, Tensor)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _agreed(specs: list[_Spec], held: dict[str, Tensor], ranks: Ranks) -> list[_Spec]:
    """Without the buffers that some rank has in another shape, such as caches."""
    unlike = [spec for spec in specs if any(getattr(held.get(n), "shape", None) != spec.shape for n in spec.names)]
    for rank, theirs in enumerate(ranks.all_gather(unlike)):
        for spec in theirs:
            if spec.is_parameter:
                raise ValueError(
                    f"Rank {rank} lacks rank 0's `{plain_name(spec.names[0])}`, or has it in another shape. Build one "
                    f"model on every rank. {_REGISTER}"
                )
        specs = [spec for spec in specs if spec not in theirs]
    return specs


def _make_room(model: nn.Module, spec: _Spec, in_place: bool) -> None:
    """Not in place if sharding will replace it: another model may share it, and would be left with the empty room."""
    tensor = getattr(*_place(model, spec.names[0]))
    room = torch.empty(spec.shape, dtype=spec.dtype, device="cpu" if tensor.is_meta else tensor.device)
    if in_place and not tensor.is_meta:
        tensor.data = room
    elif spec.is_parameter:
        tensor, old = nn.Parameter(room, tensor.requires_grad), tensor
        vars(tensor).update(vars(old))
    else:
        tensor = room
    for name in spec.names:
        setattr(*_place(model, name), tensor)


@torch.no_grad()
def _fill(target: Tensor, original: Tensor | None, device: torch.device) -> None:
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


def _own_in_ignored(model: nn.Module, ignored: Iterable[nn.Module], only_rank_0_loads: bool, ranks: Ranks) -> set[str]:
    """The names of the frozen tensors in ignored modules whose values differ by rank, and are left so."""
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
        announce(f"The ignored `{plain_name(copied[0])}` differs between ranks, and all get rank 0's. {_REGISTER}")
    return set(own)


def _fingerprint(tensor: Tensor, may_be_placeholder: bool) -> tuple[torch.Size, int] | None:
    """None for what Transformers leaves on the ranks that load nothing."""
    if tensor.is_meta:
        return None
    raw = tensor.data.cpu().contiguous().view(-1).view(torch.uint8)
    return None if may_be_placeholder and not raw.any() else (tensor.shape, zlib.crc32(raw.numpy().data))
