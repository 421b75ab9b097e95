"""Materializing a model's experts: each rank reads its own, one at a time, straight into their storage format."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
import xxhash
from torch import Tensor, nn

from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.moe.layers.base import ExpertLayer, Slot
from accelerate_kt.moe.parallel.sharding import owned_by, split_parameter
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights import states
from accelerate_kt.moe.weights.convert import convert
from accelerate_kt.moe.weights.expert_cache import CachedWeight, open_cache
from accelerate_kt.moe.weights.memory_check import Formats, require_host_memory
from accelerate_kt.moe.weights.prefetch import Prefetcher, Schedule
from accelerate_kt.moe.weights.storage import (
    Downcast,
    OnDisk,
    Quantized,
    choose_format,
    compact_storage,
    on_disk_storage,
    quantized_storage,
    storage_format,
)
from accelerate_kt.patching.patch import activate
from accelerate_kt.quantization.base import Format, QuantizedTensor
from accelerate_kt.quantization.registry import StorageFormat, format_name
from accelerate_kt.utils.limits import local_ranks
from accelerate_kt.utils.log import announce, progress_bar


def materialize(model: nn.Module, ranks: ExpertParallelGroup | None = None, may_train: bool = True) -> None:
    """Put every expert weight into host memory, in the format in which it will be used.

    With `ranks`, all of them must call it, and each keeps its part of rank 0's experts. Without, it is safe to repeat.
    """
    layers = [layer for layer in hosted_layers(model) if layer.ranks is None]
    failing_together = nullcontext if ranks is None else ranks.failing_together
    with failing_together():
        for slot in [slot for layer in layers for slot in layer.slots()] if ranks is not None else ():
            states.reopen(slot.parameter)
        formats = _plan_formats(layers, may_train)
        if may_train:
            _say_if_dequantized_to_train(layers)
        cacheable = _cacheable(layers, formats, may_train)
        if any(on_disk_storage(slot.parameter) for slot in formats):
            slots = [slot for layer in layers for slot in layer.slots()]
            planned = {slot.parameter: formats.get(slot, slot.parameter.dtype) for slot in slots}
            mapped = {parameter for weights in cacheable for parameter in weights}
            require_host_memory(model, planned, mapped, 1 if ranks is None else local_ranks() / ranks.size, may_train)
        cached = open_cache(folder, cacheable) if layers and (folder := layers[0].cache_folder) else {}
    if ranks is not None:
        _split(layers, ranks)
        formats = _plan_formats(layers, may_train)
    with failing_together():
        if cached:
            _prefetch_from(cached, layers)
        _store_all(layers, formats, cached)
    for layer in layers:
        layer.is_materialized = True
        if not layer.is_mapped:
            layer.prefetcher = Prefetcher()


def _matrices(layers: list[ExpertLayer]) -> Iterator[tuple[ExpertLayer, Slot]]:
    return ((layer, slot) for layer in layers for slot in layer.matrix_slots())


def _plan_formats(layers: list[ExpertLayer], may_train: bool) -> dict[Slot, StorageFormat]:
    """Choose each matrix's format, after reopening those that an earlier forward pass stored for another use."""
    formats = {}
    unchosen = {slot for layer in layers for slot in layer.unchosen}
    for layer, slot in _matrices(layers):
        parameter, requested = slot.parameter, layer.requested_format
        trains, keeps_format = may_train and parameter.requires_grad, layer.keeps_checkpoint_format
        if layer.is_chosen_in_full and slot not in unchosen:  # the formats are for the others
            requested, keeps_format = None, False
        is_other_format = requested is not None and format_name(requested) != format_name(storage_format(parameter))
        if is_other_format or (trains and not (keeps_format and quantized_storage(parameter))):
            states.reopen(parameter)
        # To evaluate a model must not downcast the master weights with which it trains.
        has_masters = parameter.requires_grad and not may_train and layer.is_materialized
        format = choose_format(parameter, None if has_masters else requested, trains)
        if trains and keeps_format and requested is None and (storage := on_disk_storage(parameter)):
            format = storage.source.format or format
        if trains and isinstance(format, Format):
            raise layer.untrainable_error(format)
        formats[slot] = format
    return formats


def _say_if_dequantized_to_train(layers: list[ExpertLayer]) -> None:
    for layer, slot in _matrices(layers):
        stored = storage.source.format if (storage := on_disk_storage(slot.parameter)) else None
        if stored and slot.parameter.requires_grad and layer.requested_format is None and layer.chosen is None:
            announce(
                f"The checkpoint's experts are {stored.name} and have `requires_grad`, so they are dequantized to "
                f"{format_name(slot.parameter.dtype)} and trained in full. To keep them as they are, train adapters on "
                "them with PEFT, or freeze them with `requires_grad_(False)`."
            )
            return


def _cacheable(layers: list[ExpertLayer], formats: dict[Slot, StorageFormat], may_train: bool) -> list[Formats]:
    """Select, layer by layer, the matrices to map from `kt_expert_cache`: the frozen ones that are still on disk."""
    selected, seen, left_out = [], set(), []
    for layer in layers:
        weights = {}
        for slot in layer.matrix_slots() if layer.cache_folder else ():
            parameter = slot.parameter
            if may_train and parameter.requires_grad:
                left_out += [f"`{layer.name}` trains"] if layer.chosen is None else []
            elif on_disk_storage(parameter) and parameter not in seen:
                weights[parameter] = formats[slot]
            elif parameter not in seen and not layer.is_materialized and not parameter.is_meta:
                left_out.append(f"`{layer.name}` is in memory already")
            seen.add(parameter)
        selected += [weights] if weights else []
    if left_out:
        announce(
            f"`kt_expert_cache` holds only frozen experts that `from_pretrained` left on disk with KT on. Since "
            f"{left_out[0]}, it stays in host memory."
        )
    return selected


def _prefetch_from(cached: dict[nn.Parameter, CachedWeight], layers: list[ExpertLayer]) -> None:
    """Have the layers read ahead in the cache's pages, of which this rank needs only its own experts'."""
    pages = [
        [
            each
            for slot in layer.matrix_slots()
            if slot.parameter in cached and on_disk_storage(slot.parameter)
            for each in cached[slot.parameter].bytes_of(_own_matrices(layer, slot))
        ]
        for layer in layers
    ]
    schedule = Schedule(pages)
    for index, layer in enumerate(layers):
        layer.prefetcher = Prefetcher(schedule, index)


def _split(layers: list[ExpertLayer], ranks: ExpertParallelGroup) -> None:
    """Give each rank its experts. What all can read from their own files stays on disk, and rank 0 sends the rest."""
    readable = _readable_by_each(layers, ranks)
    activate("torch.dtensor")
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for layer in layers:
        owners = [rank for rank, experts in enumerate(ranks.parts(layer.num_experts)) for _ in experts]
        for slot in layer.slots():
            whole, owner = slot.parameter, None if slot.expert is None else owners[slot.expert]
            states.upcast(whole)  # ranks send and receive in the parameter's dtype, on which all of them agree
            if whole not in replacements:
                if slot not in readable:
                    part = split_parameter(whole, owner, ranks)
                elif owner in (None, ranks.rank):
                    part = owned_by(whole, owner)
                else:
                    no_rows = torch.empty(0, *whole.shape[1:], dtype=whole.dtype, device="cpu")
                    part = owned_by(nn.Parameter(no_rows, whole.requires_grad), owner)
                replacements[whole] = replacements[part] = part  # layers can share a parameter, or a module
                if part is not whole:
                    states.split(whole, part)
            slot.module._parameters[slot.name] = replacements[whole]
        layer.ranks = ranks


def _readable_by_each(layers: list[ExpertLayer], ranks: ExpertParallelGroup) -> set[Slot]:
    """Select the weights that are on disk on every rank, and have rank 0's values there. All ranks must call it.

    Ranks that opened rank 0's very files read nothing for this. One with a copy checksums all bytes of its own experts,
    and rank 0 does so for the same experts.
    """
    found = [(layer, slot, on_disk_storage(slot.parameter)) for layer in layers for slot in layer.slots()]
    files = ranks.all_gather([storage and (storage.files, storage.earlier_dtypes) for _, _, storage in found])
    readable = set()
    sums: dict[tuple[int, int], int] = {}  # by the weight's index in `found`, and the rank that has a copy
    with ranks.failing_together():
        for index, ((layer, slot, storage), *theirs) in enumerate(zip(found, *files, strict=True)):
            if storage is None or None in theirs:
                continue
            readable.add(slot)
            count = layer.num_experts if slot.expert is not None else len(slot.parameter)
            for rank, experts in enumerate(ranks.parts(count)):
                if theirs[rank] != theirs[0] and ranks.rank in (0, rank):
                    sums[index, rank] = checksum(storage, _matrices_in(slot, experts))
    first, *others = ranks.all_gather(sums)
    differing = sorted(key for theirs in others for key, value in theirs.items() if value != first[key])
    if differing:
        (layer, slot, _), rank = found[differing[0][0]], differing[0][1]
        announce(
            f"Rank {rank}'s copy of the model differs from rank 0's, first in `{slot.name}` of `{layer.name}`. All get "
            "rank 0's weights, which takes more memory. Copy the model again."
        )
    return readable - {found[index][1] for index, _ in differing}


def checksum(storage: OnDisk, experts: range) -> int:
    """Hash every stored byte of these experts, one at a time, and leave the weight on disk."""
    state = xxhash.xxh3_64(repr((storage.source.dtype, storage.earlier_dtypes)).encode())
    for expert in experts:
        quantized = storage.source.read_quantized(expert) if storage.source.format else None
        for tensor in [storage.source.read(expert)] if quantized is None else [quantized.values, quantized.scales]:
            state.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return state.intdigest()


def _matrices_in(slot: Slot, experts: range) -> range:
    """Return the indices, in a slot's whole parameter, of these experts. A `ModuleList` expert's has only index 0."""
    return experts if slot.expert is None else range(slot.expert in experts)


def _own_matrices(layer: ExpertLayer, slot: Slot) -> range:
    """Return the indices of this rank's matrices in a slot's whole parameter."""
    if slot.expert is not None:
        return _matrices_in(slot, layer.local_experts)
    return (
        range(len(slot.parameter)) if layer.ranks is None else layer.ranks.parts(len(slot.parameter))[layer.ranks.rank]
    )


def _store_all(
    layers: list[ExpertLayer], formats: dict[Slot, StorageFormat], cached: dict[nn.Parameter, CachedWeight]
) -> None:
    """Store each matrix that is not in its format yet, with one progress bar on each machine."""
    sharers: dict[nn.Parameter, list[Slot]] = {}  # layers can share a parameter
    for slot in formats:
        sharers.setdefault(slot.parameter, []).append(slot)
    work = [(layer, slot) for layer, slot in _matrices(layers) if _needs_storing(slot.parameter, formats[slot])]
    total = sum(len(_own_matrices(layer, slot)) for layer, slot in work)
    with progress_bar("Loading experts", total, "matrix") as bar:
        for layer, slot in work:
            if _needs_storing(slot.parameter, formats[slot]):
                slots = sharers.pop(slot.parameter)
                stored = _store(layer, slot, formats[slot], cached.get(slot.parameter), bar.update)
                for each in slots:
                    each.module._parameters[each.name] = stored


def _needs_storing(parameter: nn.Parameter, format: StorageFormat) -> bool:
    if on_disk_storage(parameter):
        return True
    return format_name(storage_format(parameter)) != format_name(format) and parameter.numel() > 0


def _store(
    layer: ExpertLayer, slot: Slot, format: StorageFormat, cached: CachedWeight | None, progress: Callable[[], object]
) -> nn.Parameter:
    """Convert or map this rank's part of one parameter, and return the parameter that holds the result."""
    parameter, ranks = slot.parameter, layer.ranks if slot.expert is None else None
    on_disk, earlier = on_disk_storage(parameter), compact_storage(parameter)
    experts = _own_matrices(layer, slot)
    cached = cached if on_disk and experts else None
    weights, parts = cached.take(experts) if cached else convert(parameter, experts, format, progress)
    shape, dtype = parameter.shape if ranks is None else torch.Size(weights.shape), parameter.dtype
    # A copy, since the parameter's own will point to its successor. Once split, a weight is never reopened.
    origin: states.WeightStorage | None = dataclasses.replace(on_disk) if on_disk and layer.ranks is None else None
    held: states.WeightStorage | Tensor
    if isinstance(weights, QuantizedTensor):
        if earlier:
            parts, origin = earlier.digest_parts, earlier.origin if layer.ranks is None else None
        held = Quantized(
            shape=shape, dtype=dtype, matrices=weights, digest_parts=parts, origin=origin, is_mapped=bool(cached)
        )
    elif cached or weights.dtype != dtype:  # as a plain tensor, a mapped weight would be copied when it is split
        origin = origin if cached or (on_disk and on_disk.source.dtype != weights.dtype) else None
        held = Downcast(
            shape=shape, dtype=dtype, matrices=weights, digest_parts=parts, origin=origin, is_mapped=bool(cached)
        )
    else:
        held = weights.view(shape)
    return states.store(parameter, held, ranks)
