"""Giving a model's experts their final place: read, cut to this rank's part, and narrowed."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from accelerate_kt.experts.assignment import patch_data_assignment
from accelerate_kt.experts.contents import (
    Narrowed,
    Quantised,
    as_shard,
    compact,
    form_of,
    lazy_shard,
    quantised,
    unread,
)
from accelerate_kt.experts.layer import ExpertLayer, Slot
from accelerate_kt.experts.ranks import HostRanks
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.experts.room import require_room
from accelerate_kt.experts.same_files import readable_by_each
from accelerate_kt.experts.shards import owned_by, split_parameter
from accelerate_kt.experts.stand_ins import hold_as, make_plain
from accelerate_kt.experts.storing import Form, form_for, name_of, store
from accelerate_kt.formats.format import Format
from accelerate_kt.formats.matrices import Matrices
from accelerate_kt.limits import local_ranks
from accelerate_kt.log import announce


def settle(model: nn.Module, ranks: HostRanks | None = None, may_train: bool = True) -> None:
    """With `ranks` it is collective, and each keeps its part of rank 0's experts. Without, it is safe to repeat."""
    layers = [layer for layer in hosted_layers(model) if layer.ranks is None]
    together = nullcontext if ranks is None else ranks.failing_together
    with together():
        forms = {slot: _form(layer, slot, may_train) for layer, slot in _matrices(layers)}
        if may_train:
            _say_if_widened_to_train(layers)
        if any(unread(slot.parameter) for slot in forms):
            held = {slot.parameter: forms.get(slot, slot.parameter.dtype) for layer in layers for slot in layer.slots()}
            require_room(model, held, 1 if ranks is None else local_ranks() / ranks.size, may_train)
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
        layer.is_settled = True


def _matrices(layers: list[ExpertLayer]) -> Iterator[tuple[ExpertLayer, Slot]]:
    return ((layer, slot) for layer in layers for slot in layer.matrix_slots())


def _form(layer: ExpertLayer, slot: Slot, may_train: bool) -> Form:
    trains = may_train and slot.parameter.requires_grad
    is_other_form = layer.form is not None and name_of(layer.form) != name_of(form_of(slot.parameter))
    if is_other_form or (trains and not (layer.keeps_published and quantised(slot.parameter))):
        _unsettle(slot.parameter)
    # To evaluate a model must not narrow the masters with which it trains.
    has_masters = slot.parameter.requires_grad and not may_train and layer.is_settled
    form = form_for(slot.parameter, None if has_masters else layer.form, trains)
    if trains and layer.keeps_published and layer.form is None and (content := unread(slot.parameter)):
        form = content.source.format or form
    if trains and isinstance(form, Format):
        raise layer.untrainable(form)
    return form


def _say_if_widened_to_train(layers: list[ExpertLayer]) -> None:
    for layer, slot in _matrices(layers):
        stored = content.source.format if (content := unread(slot.parameter)) else None
        if stored and slot.parameter.requires_grad and layer.form is None:
            announce(
                f"The checkpoint's experts are {stored.name} and have `requires_grad`, so they are widened to "
                f"{name_of(slot.parameter.dtype)} and trained in full. To keep them as they are, train adapters on "
                "them with PEFT, or freeze them with `requires_grad_(False)`."
            )
            return


def _unsettle(parameter: nn.Parameter) -> None:
    """If it ran before `prepare`, it may have been stored for another use."""
    if (held := compact(parameter)) and held.origin:
        hold_as(parameter, held.origin.cast(held.dtype))


def _needs_storing(parameter: nn.Parameter, form: Form) -> bool:
    return bool(unread(parameter)) or (name_of(form_of(parameter)) != name_of(form) and parameter.numel() > 0)


def _experts_here(layer: ExpertLayer, slot: Slot) -> range:
    return layer.local_experts if slot.expert is None else range(slot.expert in layer.local_experts)


def _stored(layer: ExpertLayer, slot: Slot, form: Form, progress: Callable[[], Any]) -> nn.Parameter:
    """The same object if possible, since an optimizer may hold it."""
    parameter, experts, origin = slot.parameter, _experts_here(layer, slot), unread(slot.parameter)
    origin = origin and dataclasses.replace(origin)  # the parameter's own will point to its successor
    first = 0 if origin else experts.start  # else it is this rank's part already
    weights, parts = store(parameter, range(experts.start - first, experts.stop - first), form, first, progress)
    ranks, shape, dtype = layer.ranks if slot.expert is None else None, parameter.shape, parameter.dtype
    own_shape = shape if ranks is None else torch.Size(weights.shape)
    content: Narrowed | Quantised
    if isinstance(weights, Matrices):
        if earlier := compact(parameter):
            parts, origin = earlier.digest_parts, earlier.origin
        origin = origin if layer.ranks is None else None
        content = Quantised(shape=own_shape, dtype=dtype, matrices=weights, digest_parts=parts, origin=origin)
    elif weights.dtype != dtype:
        origin = origin if origin and origin.source.dtype != weights.dtype and layer.ranks is None else None
        content = Narrowed(shape=own_shape, dtype=dtype, matrices=weights, digest_parts=parts, origin=origin)
    elif ranks is None:
        hold_as(parameter, weights.view(shape))
        return parameter
    else:
        return nn.Parameter(as_shard(weights, shape, ranks), parameter.requires_grad)
    if ranks is None:
        hold_as(parameter, content)
        return parameter
    return nn.Parameter(lazy_shard(content, shape, ranks), parameter.requires_grad)


def _split(layers: list[ExpertLayer], ranks: HostRanks) -> None:
    """What every rank can read from its own files is left for `_stored`. Rank 0 sends the rest."""
    slots = [slot for layer in layers for slot in layer.slots()]
    for slot in slots:
        _unsettle(slot.parameter)
    readable = readable_by_each(layers, ranks)
    patch_data_assignment()
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for layer in layers:
        owners = [rank for rank, part in enumerate(ranks.parts(layer.num_experts)) for _ in part]
        for slot in layer.slots():
            layer.widen(slot)  # ranks send and receive the type that all of them asked for
            whole, owner = slot.parameter, None if slot.expert is None else owners[slot.expert]
            if whole not in replacements:
                if slot not in readable:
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
