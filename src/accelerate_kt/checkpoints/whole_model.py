"""Saving a model with split experts as other libraries would, while rank 0 holds only a few layers at a time."""

import inspect
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from accelerate.utils import convert_file_size_to_int
from torch import Tensor, nn

from accelerate_kt.checkpoints import atomic, manifest
from accelerate_kt.checkpoints.joining import join
from accelerate_kt.experts.attach import host_slots
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.experts.shards import local
from accelerate_kt.fsdp2.arrival import require_all_ranks
from accelerate_kt.fsdp2.state import entries_of, gathered
from accelerate_kt.overriding import shadowed
from accelerate_kt.quantized.state import with_scales
from accelerate_kt.weight_files import PICKLED, SAFE, ModelFiles

PART_BYTES = 2**27

Save = Callable[[str, dict[str, Any]], Any]


def saves_adapter(model: nn.Module) -> bool:
    inner = getattr(model, "_orig_mod", model)
    return hasattr(type(inner), "get_base_model") or getattr(inner, "_hf_peft_config_loaded", False)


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
) -> Any:
    """Collective. Rank 0 calls `save(folder, state)` for each part, and joins the `files` that it writes.

    Files are put together up to `shard_bytes`. Where their names are not known, there is one part.
    """
    require_all_ranks("gather the model's weights")
    ranks, entries = host_ranks(), entries_of(model, without)
    parts = [entries] if files is None else _parts_of(model, entries)
    if ranks.from_rank_0(os.path.isfile(folder)):
        raise NotADirectoryError(f"{folder} is a file, so the model was not saved. Give a folder.")

    def save_part(part: dict[str, Any], path: Any) -> Any:
        state = gathered(model, part)
        with ranks.failing_together():
            if ranks.rank == 0:
                with manifest.amending(path):
                    return save(os.fspath(path), state)
        return None

    if files is None or len(parts) == 1:
        return save_part(entries, folder)
    folder = Path(os.path.abspath(folder))
    draft = atomic.draft_of(folder)
    places = [draft, *(draft.parent / f".part-{index}" for index in range(1, len(parts)))]
    if ranks.rank == 0:
        shutil.rmtree(draft.parent, ignore_errors=True)
    for part, place in zip(parts, places, strict=True):
        save_part(part, place)
    with ranks.failing_together():
        if ranks.rank == 0:
            join(places, files, shard_bytes)
            with manifest.amending(folder):  # loaders might prefer an earlier save's weights, so those go
                atomic.publish(draft, folder, [files.index_file, *(file.name for file in files.found_in(folder))])
    return None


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


def _parts_of(model: nn.Module, entries: dict[str, Any]) -> list[dict[str, Any]]:
    """Whole layers, since a layer's weights may be converted together. The dense part goes with the first."""
    layers = [{slot.parameter for slot in layer.slots()} for layer in hosted_layers(model)]
    shares = host_ranks().share([sum(local(parameter).nbytes for parameter in layer) for layer in layers])
    part_of: dict[int, int] = {}
    last = filled = 0
    for layer, size in zip(layers, map(sum, zip(*shares, strict=True)), strict=True):
        if filled and filled + size > PART_BYTES:
            last, filled = last + 1, 0
        filled += size
        part_of |= {id(parameter): last for parameter in layer}
    parts: dict[int, dict[str, Any]] = {}
    for name, value in entries.items():
        parts.setdefault(part_of.get(id(value), 0), {})[name] = value
    return list(parts.values())
