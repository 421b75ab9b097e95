"""Saving a model with split or quantised experts as other libraries would, holding only a few layers at a time."""

import inspect
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from accelerate.utils import convert_file_size_to_int
from torch import Tensor, nn

from accelerate_kt.checkpoints import atomic, manifest
from accelerate_kt.checkpoints.joining import join
from accelerate_kt.experts.attach import host_slots
from accelerate_kt.experts.contents import compact, decoded
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.experts.registry import has_split_experts, hosted_layers
from accelerate_kt.experts.shards import owner_of
from accelerate_kt.fsdp2.arrival import require_all_ranks
from accelerate_kt.fsdp2.state import entries_of, gathered
from accelerate_kt.names import parameters_by_name, printed_name
from accelerate_kt.overriding import shadowed
from accelerate_kt.patching.names import marker
from accelerate_kt.quantized.state import with_scales
from accelerate_kt.ranks import Ranks
from accelerate_kt.weight_files import PICKLED, SAFE, ModelFiles

PART_BYTES = 2**27

Save = Callable[[str, dict[str, Any]], Any]


class _Alone(Ranks):
    """This process, which has the whole model, even if it belongs to a job."""

    def __init__(self) -> None:
        self.group, self.rank, self.size = None, 0, 1


def saving_ranks(model: nn.Module) -> Ranks:
    return host_ranks() if has_split_experts(model) else _Alone()


def needs_decoding(entries: dict[str, Any]) -> bool:
    """Whether any is quantised or downcast. A writer would upcast those all at once, or for good."""
    return any(isinstance(value, Tensor) and compact(value) for value in entries.values())


def saves_adapter(model: nn.Module) -> bool:
    inner = marker(model, "_orig_mod", model)
    return hasattr(type(inner), "get_base_model") or marker(inner, "_hf_peft_config_loaded", False)


def save_gathered(
    model: nn.Module, folder: Any, save: Save, files: ModelFiles | None = SAFE, shard_bytes: int = 0
) -> Any:
    """What `save_pretrained` writes: of a PEFT model, the adapter. Arguments are as for `save_in_parts`."""
    if not saves_adapter(model):
        return save_in_parts(model, folder, save, files, shard_bytes)
    frozen = [slot.parameter for slot in host_slots(model) if not (slot.is_adapter or slot.parameter.requires_grad)]
    return save_in_parts(model, folder, save, None, without=frozen)


def save_in_parts(
    model: nn.Module,
    folder: Any,
    save: Save,
    files: ModelFiles | None,
    shard_bytes: int = 0,
    without: Collection[Tensor] = (),
    state: dict[str, Any] | None = None,
) -> Any:
    """Collective. Rank 0 calls `save(folder, state)` for each part, and joins the `files` that it writes.

    Files are put together up to `shard_bytes`. Where their names are not known, there is one part. `state`
    stands for that of a model which is not split.
    """
    if is_split := has_split_experts(model):
        require_all_ranks("gather the model's weights")
    ranks, entries = saving_ranks(model), entries_of(model, without) if state is None else state
    parts = [entries] if files is None else _parts_of(model, entries)
    if ranks.from_rank_0(os.path.isfile(folder)):
        raise NotADirectoryError(f"{folder} is a file, so the model was not saved. Give a folder.")

    def save_part(part: dict[str, Any], path: Any) -> Any:
        whole = gathered(model, part) if is_split else _decoded(part)
        with ranks.failing_together():
            if ranks.rank == 0:
                with manifest.amending(path):
                    return save(os.fspath(path), whole)
        return None

    with ranks.failing_together():
        if ranks.rank == 0 and files is not None and files.variant is None:
            manifest.set_weights_aside(folder)
    if files is None or len(parts) == 1:
        return save_part(entries, folder)
    folder = Path(os.path.abspath(folder))
    draft = atomic.draft_of(folder)
    places = [draft, *(draft.parent / f".part-{index}" for index in range(1, len(parts)))]
    with ranks.failing_together():
        if ranks.rank == 0:
            shutil.rmtree(draft.parent, ignore_errors=True)
            atomic.make_draft(draft)
    for part, place in zip(parts, places, strict=True):
        save_part(part, place)
    with ranks.failing_together():
        if ranks.rank == 0:
            join(places, files, shard_bytes)
            with manifest.amending(folder):  # loaders might prefer an earlier save's weights, so those go
                atomic.publish(draft, folder, [files.index_file, *(file.name for file in files.found_in(folder))])
    return None


def _decoded(entries: dict[str, Any]) -> dict[str, Any]:
    """Upstream removes tied names only from the kind of mapping that `state_dict` returns."""
    return OrderedDict((name, decoded(v).detach() if isinstance(v, Tensor) else v) for name, v in entries.items())


def save_model(
    accelerator: Any, upstream: Callable[..., Any], model: nn.Module, folder: Any, *args: Any, **kwargs: Any
) -> None:
    """`Accelerator.save_model`, which stores a PEFT model's base too."""
    call = inspect.signature(upstream).bind(model, folder, *args, **kwargs)
    call.apply_defaults()

    def save(path: str, state: dict[str, Any]) -> None:
        with shadowed(accelerator, get_state_dict=lambda _: with_scales(state, model)):
            upstream(model, path, *args, **kwargs)

    files = SAFE if call.arguments["safe_serialization"] else PICKLED
    save_in_parts(model, folder, save, files, convert_file_size_to_int(call.arguments["max_shard_size"]))


def _bytes(parameter: Tensor) -> int:
    return parameter.numel() * parameter.itemsize


def _parts_of(model: nn.Module, entries: dict[str, Any]) -> list[dict[str, Any]]:
    """Whole layers, since a layer's weights may be converted together. The dense part goes with the first."""
    layers = [{slot.parameter for slot in layer.slots()} for layer in hosted_layers(model)]
    ranks = saving_ranks(model)  # a stack has its whole shape on every rank, and a listed expert on its owner
    shares = ranks.share([sum(_bytes(p) for p in layer if ranks.rank == (owner_of(p) or 0)) for layer in layers])
    part_of: dict[Tensor, int] = {}
    last = filled = 0
    for layer, size in zip(layers, map(sum, zip(*shares, strict=True)), strict=True):
        if filled and filled + size > PART_BYTES:
            last, filled = last + 1, 0
        filled += size
        part_of |= dict.fromkeys(layer, last)
    numbers = {name: part_of.get(parameter, 0) for name, parameter in parameters_by_name(model).items()}
    parts: dict[int, dict[str, Any]] = {}
    for name, value in entries.items():
        parts.setdefault(numbers.get(printed_name(name), 0), {})[name] = value
    return list(parts.values())
