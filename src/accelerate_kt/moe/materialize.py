"""Giving a model's experts their final place: read, cut to this rank's part, and narrowed.

Finding the expert weights that each rank may read from its own files, because those hold rank 0's values.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from tqdm.auto import tqdm

from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.moe.layers.base import ExpertLayer, Slot
from accelerate_kt.moe.parallel.sharding import owned_by, split_parameter
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights.lazy import hold_as, make_plain
from accelerate_kt.moe.weights.memory_check import require_host_memory
from accelerate_kt.moe.weights.states import StorageFormat, choose_format, format_name, store
from accelerate_kt.moe.weights.storage import (
    Downcast,
    OnDisk,
    Quantized,
    as_shard,
    compact_storage,
    lazy_shard,
    on_disk_storage,
    quantized_storage,
    storage_format,
)
from accelerate_kt.patching.patch import activate
from accelerate_kt.quantization.base import Format, QuantizedTensor
from accelerate_kt.utils.limits import local_ranks
from accelerate_kt.utils.log import announce


def materialize(model: nn.Module, ranks: ExpertParallelGroup | None = None, may_train: bool = True) -> None:
    """With `ranks` it is collective, and each keeps its part of rank 0's experts. Without, it is safe to repeat."""
    layers = [layer for layer in hosted_layers(model) if layer.ranks is None]
    together = nullcontext if ranks is None else ranks.failing_together
    with together():
        forms = {slot: _form(layer, slot, may_train) for layer, slot in _matrices(layers)}
        if may_train:
            _say_if_widened_to_train(layers)
        if any(on_disk_storage(slot.parameter) for slot in forms):
            held = {slot.parameter: forms.get(slot, slot.parameter.dtype) for layer in layers for slot in layer.slots()}
            require_host_memory(model, held, 1 if ranks is None else local_ranks() / ranks.size, may_train)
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


def _form(layer: ExpertLayer, slot: Slot, may_train: bool) -> StorageFormat:
    trains = may_train and slot.parameter.requires_grad
    is_other_form = layer.form is not None and format_name(layer.form) != format_name(storage_format(slot.parameter))
    if is_other_form or (trains and not (layer.keeps_published and quantized_storage(slot.parameter))):
        _unsettle(slot.parameter)
    # To evaluate a model must not narrow the masters with which it trains.
    has_masters = slot.parameter.requires_grad and not may_train and layer.is_settled
    form = choose_format(slot.parameter, None if has_masters else layer.form, trains)
    if trains and layer.keeps_published and layer.form is None and (content := on_disk_storage(slot.parameter)):
        form = content.source.format or form
    if trains and isinstance(form, Format):
        raise layer.untrainable(form)
    return form


def _say_if_widened_to_train(layers: list[ExpertLayer]) -> None:
    for layer, slot in _matrices(layers):
        stored = content.source.format if (content := on_disk_storage(slot.parameter)) else None
        if stored and slot.parameter.requires_grad and layer.form is None:
            announce(
                f"The checkpoint's experts are {stored.name} and have `requires_grad`, so they are widened to "
                f"{format_name(slot.parameter.dtype)} and trained in full. To keep them as they are, train adapters on "
                "them with PEFT, or freeze them with `requires_grad_(False)`."
            )
            return


def _unsettle(parameter: nn.Parameter) -> None:
    """If it ran before `prepare`, it may have been stored for another use."""
    if (held := compact_storage(parameter)) and held.origin:
        hold_as(parameter, held.origin.cast(held.dtype))


def _needs_storing(parameter: nn.Parameter, form: StorageFormat) -> bool:
    return bool(on_disk_storage(parameter)) or (
        format_name(storage_format(parameter)) != format_name(form) and parameter.numel() > 0
    )


def _experts_here(layer: ExpertLayer, slot: Slot) -> range:
    return layer.local_experts if slot.expert is None else range(slot.expert in layer.local_experts)


def _stored(layer: ExpertLayer, slot: Slot, form: StorageFormat, progress: Callable[[], Any]) -> nn.Parameter:
    """The same object if possible, since an optimizer may hold it."""
    parameter, experts, origin = slot.parameter, _experts_here(layer, slot), on_disk_storage(slot.parameter)
    origin = origin and dataclasses.replace(origin)  # the parameter's own will point to its successor
    first = 0 if origin else experts.start  # else it is this rank's part already
    weights, parts = store(parameter, range(experts.start - first, experts.stop - first), form, first, progress)
    ranks, shape, dtype = layer.ranks if slot.expert is None else None, parameter.shape, parameter.dtype
    own_shape = shape if ranks is None else torch.Size(weights.shape)
    content: Downcast | Quantized
    if isinstance(weights, QuantizedTensor):
        if earlier := compact_storage(parameter):
            parts, origin = earlier.digest_parts, earlier.origin
        origin = origin if layer.ranks is None else None
        content = Quantized(shape=own_shape, dtype=dtype, matrices=weights, digest_parts=parts, origin=origin)
    elif weights.dtype != dtype:
        origin = origin if origin and origin.source.dtype != weights.dtype and layer.ranks is None else None
        content = Downcast(shape=own_shape, dtype=dtype, matrices=weights, digest_parts=parts, origin=origin)
    elif ranks is None:
        hold_as(parameter, weights.view(shape))
        return parameter
    else:
        return nn.Parameter(as_shard(weights, shape, ranks), parameter.requires_grad)
    if ranks is None:
        hold_as(parameter, content)
        return parameter
    return nn.Parameter(lazy_shard(content, shape, ranks), parameter.requires_grad)


def _split(layers: list[ExpertLayer], ranks: ExpertParallelGroup) -> None:
    """What every rank can read from its own files is left for `_stored`. Rank 0 sends the rest."""
    slots = [slot for layer in layers for slot in layer.slots()]
    for slot in slots:
        _unsettle(slot.parameter)
    readable = readable_by_each(layers, ranks)
    activate("torch.dtensor")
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


def readable_by_each(layers: list[ExpertLayer], ranks: ExpertParallelGroup) -> set[Slot]:
    """Select the weights that are unread on every rank, and the same there. Collective.

    Ranks that opened rank 0's very files read nothing for this. One with a copy checksums all bytes of its own experts,
    and rank 0 does so for the same experts.
    """
    found = [(layer, slot, on_disk_storage(slot.parameter)) for layer in layers for slot in layer.slots()]
    files = ranks.all_gather([content and (content.files, content.earlier_types) for _, _, content in found])
    readable = set()
    sums: dict[tuple[int, int], int] = {}  # by the weight's number in `found`, and the rank that has a copy
    with ranks.failing_together():
        for index, ((layer, slot, content), *theirs) in enumerate(zip(found, *files, strict=True)):
            if content is None or None in theirs:
                continue
            readable.add(slot)
            for rank, part in enumerate(ranks.parts(layer.num_experts)):
                if theirs[rank] != theirs[0] and ranks.rank in (0, rank):
                    sums[index, rank] = checksum(content, part if slot.expert is None else range(slot.expert in part))
    first, *others = ranks.all_gather(sums)
    differing = sorted(key for theirs in others for key, value in theirs.items() if value != first[key])
    if differing:
        (layer, slot, _), rank = found[differing[0][0]], differing[0][1]
        announce(
            f"Rank {rank}'s copy of the model differs from rank 0's, first in `{slot.name}` of `{layer.name}`. All get "
            "rank 0's weights, which takes more memory. Copy the model again."
        )
    return readable - {found[index][1] for index, _ in differing}


def checksum(content: OnDisk, experts: range) -> int:
    """Hash every stored byte of these experts, one at a time, and leave the weight unread."""
    state = xxhash.xxh3_64(repr((content.source.dtype, content.earlier_types)).encode())
    for expert in experts:
        packed = content.source.packed(expert) if content.source.format else None
        for tensor in [content.source.read(expert)] if packed is None else [packed.values, packed.scales]:
            state.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return state.intdigest()
