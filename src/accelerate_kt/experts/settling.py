"""Giving a model's experts their final place: read, cut to this rank's part, and narrowed."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from accelerate_kt.digest import digest_of, local_parts
from accelerate_kt.experts.contents import Quantised, as_shard, quantised, unread
from accelerate_kt.experts.layer import ExpertLayer, Slot
from accelerate_kt.experts.ranks import HostRanks
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.experts.shards import owned_by, split_parameter
from accelerate_kt.experts.stand_ins import StandIn, make_plain, stand_in_for
from accelerate_kt.experts.storing import Form, bytes_per_weight, form_for, name_of, store
from accelerate_kt.formats.format import Format
from accelerate_kt.formats.matrices import Matrices
from accelerate_kt.host import host_memory, local_ranks


def settle(model: nn.Module, ranks: HostRanks | None = None, may_train: bool = True) -> None:
    """With `ranks` it is collective, and each keeps its part of rank 0's experts. Without, it is safe to repeat."""
    layers = [layer for layer in hosted_layers(model) if layer.ranks is None]
    together = nullcontext if ranks is None else ranks.failing_together
    with together():
        forms = {slot: _form(layer, slot, may_train) for layer, slot in _matrices(layers)}
        _require_room(model, layers, forms, ranks, may_train)
    if ranks is not None:
        _split(layers, ranks)
        forms = {slot: _form(layer, slot, may_train) for layer, slot in _matrices(layers)}
    sharers: dict[nn.Parameter, list[Slot]] = {}  # layers can share a parameter
    for slot in forms:
        sharers.setdefault(slot.parameter, []).append(slot)
    work = [(layer, slot) for layer, slot in _matrices(layers) if _needs_storing(slot.parameter, forms[slot])]
    total, is_quiet = sum(len(_experts_here(*item)) for item in work), os.environ.get("LOCAL_RANK", "0") != "0"
    with (
        together(),
        tqdm(total=total, desc="Loading experts", unit="matrix", delay=1, mininterval=1, disable=is_quiet) as bar,
    ):
        for layer, slot in work:
            if _needs_storing(slot.parameter, forms[slot]):
                slots, stored = sharers.pop(slot.parameter), _stored(layer, slot, forms[slot], bar.update)
                for each in slots:
                    each.module._parameters[each.name] = stored
    for layer in layers:
        for slot in layer.slots():
            if not slot.is_adapter and (ranks is not None or slot not in layer.first_digests):
                layer.first_digests[slot] = local_parts(slot.parameter)


def _matrices(layers: list[ExpertLayer]) -> Iterator[tuple[ExpertLayer, Slot]]:
    return ((layer, slot) for layer in layers for slot in layer.matrix_slots())


def _form(layer: ExpertLayer, slot: Slot, may_train: bool) -> Form:
    trains = may_train and slot.parameter.requires_grad
    form = form_for(slot.parameter, layer.form, trains)
    if trains and isinstance(form, Format):
        raise layer.untrainable(form)
    if trains and slot in layer.asked_types:
        layer.widen(slot)
        return slot.parameter.dtype
    return form


def _needs_storing(parameter: nn.Parameter, form: Form) -> bool:
    if held := quantised(parameter):
        return name_of(held.matrices.format) != name_of(form)
    return bool(unread(parameter)) or (parameter.dtype != form and parameter.numel() > 0)


def _experts_here(layer: ExpertLayer, slot: Slot) -> range:
    return layer.local_experts if slot.expert is None else range(slot.expert in layer.local_experts)


def _stored(layer: ExpertLayer, slot: Slot, form: Form, progress: Callable[[], Any]) -> nn.Parameter:
    """The same object if possible, since an optimizer may hold it."""
    parameter, experts, origin = slot.parameter, _experts_here(layer, slot), unread(slot.parameter)
    first = 0 if origin else experts.start  # else it is this rank's part already
    weights, parts = store(parameter, range(experts.start - first, experts.stop - first), form, first, progress)
    ranks, shape, dtype = layer.ranks if slot.expert is None else None, parameter.shape, parameter.dtype
    layer.first_digests.pop(slot, None)
    if isinstance(weights, Matrices):
        if earlier := quantised(parameter):
            parts, origin = earlier.digest_parts, earlier.origin
        dtype, origin = layer.asked_types.pop(slot, dtype), origin if layer.ranks is None else None
        content = Quantised(shape=shape, dtype=dtype, matrices=weights, digest_parts=parts, ranks=ranks, origin=origin)
        return StandIn(content, parameter.requires_grad) if ranks else stand_in_for(parameter, content)
    if weights.dtype != dtype:
        layer.asked_types.setdefault(slot, dtype)
    if ranks is not None:
        return nn.Parameter(as_shard(weights, shape, ranks), parameter.requires_grad)
    make_plain(parameter, weights.view(shape))
    return parameter


def _split(layers: list[ExpertLayer], ranks: HostRanks) -> None:
    """What every rank can read from its own files is left for `_store`. Rank 0 sends the rest."""
    slots = [slot for layer in layers for slot in layer.slots()]
    for slot in slots:
        if (held := quantised(slot.parameter)) and held.origin:  # it ran before `prepare`
            stand_in_for(slot.parameter, held.origin.cast(held.dtype))
    shares = ranks.share(([bool(unread(slot.parameter)) for slot in slots], _sample(slots)))
    has_same_files = all(sample == shares[0][1] for _, sample in shares)
    is_unread = dict(zip(slots, map(all, zip(*(flags for flags, _ in shares), strict=True)), strict=True))
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for layer in layers:
        owners = [rank for rank, part in enumerate(ranks.parts(layer.num_experts)) for _ in part]
        for slot in layer.slots():
            layer.widen(slot)  # ranks send and receive the type that all of them asked for
            whole, owner = slot.parameter, None if slot.expert is None else owners[slot.expert]
            if whole not in replacements:
                if not (has_same_files and is_unread[slot]):
                    part = split_parameter(whole, owner, ranks)
                elif owner in (None, ranks.rank):
                    part = owned_by(whole, owner)
                else:
                    part = owned_by(nn.Parameter(_no_rows(whole), whole.requires_grad), owner)
                replacements[whole] = replacements[part] = part  # layers can share a parameter, or a module
                if part is not whole:  # an optimizer may still hold it, and with it every rank's experts
                    make_plain(whole, torch.empty(0, dtype=whole.dtype, device=whole.device))
            slot.module._parameters[slot.name] = replacements[whole]
        layer.ranks = ranks


def _no_rows(like: Tensor) -> Tensor:
    return torch.empty(0, *like.shape[1:], dtype=like.dtype, device="cpu")


def _sample(slots: list[Slot]) -> list[int]:
    """Tells one checkpoint from another, by the first and the last of its matrices."""
    contents = [content for slot in slots if (content := unread(slot.parameter))]
    return [digest_of([local_parts(content.read(0))]) for content in contents[:1] + contents[-1:]]


def _require_room(
    model: nn.Module, layers: list[ExpertLayer], forms: dict[Slot, Form], ranks: HostRanks | None, may_train: bool
) -> None:
    """Counts only what is certain: the experts, and the gradients of those that train."""
    if not any(unread(slot.parameter) for slot in forms):
        return
    share = 1 if ranks is None else local_ranks() / ranks.size
    sizes = {
        slot.parameter: 8
        if may_train and slot.parameter.requires_grad
        else bytes_per_weight(forms.get(slot, torch.bfloat16))
        for layer in layers
        for slot in layer.slots()
    }
    needed = share * sum(parameter.numel() * size for parameter, size in sizes.items())
    if needed > (present := host_memory(with_swap=True)):
        name = getattr(getattr(model, "config", None), "name_or_path", "") or "MODEL"
        raise MemoryError(
            f"The experts need at least {needed / 1e9:,.1f} GB on this machine, which has {present / 1e9:,.1f} GB, so "
            "they were not loaded. Freeze them and train adapters, set `kt_expert_weight_format` to int8 or int4, or "
            f"add machines. `accelerate-kt estimate {name}` lists what fits."
        )
