"""Saving a model with split experts as Transformers or PEFT would, while rank 0 holds only a few layers at a time."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils.constants import SAFE_WEIGHTS_INDEX_NAME
from safetensors import safe_open
from torch import nn

from accelerate_kt.checkpoints import atomic
from accelerate_kt.experts.attach import host_slots
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.experts.shards import local
from accelerate_kt.fsdp2.arrival import require_all_ranks
from accelerate_kt.fsdp2.state import entries_of, gathered

PART_BYTES = 2**27
_WEIGHT_FILES = "model*.safetensors"

Save = Callable[[str, dict[str, Any]], Any]


def saves_adapter(model: nn.Module) -> bool:
    inner = getattr(model, "_orig_mod", model)
    return hasattr(type(inner), "get_base_model") or getattr(inner, "_hf_peft_config_loaded", False)


def save_gathered(model: nn.Module, folder: Any, save: Save, at_once: bool = False) -> Any:
    """Collective. Rank 0 calls `save(folder, state)`, or calls it for each part and joins the results."""
    require_all_ranks("gather the model's weights")
    ranks = host_ranks()
    if saves_adapter(model):
        frozen = [slot.parameter for slot in host_slots(model) if not (slot.is_adapter or slot.parameter.requires_grad)]
        parts = [entries_of(model, without=frozen)]
    else:
        parts = [entries_of(model)] if at_once else _parts_of(model)

    def save_part(part: dict[str, Any], path: Any) -> Any:
        state = gathered(model, part)
        with ranks.failing_together():
            return save(os.fspath(path), state) if ranks.rank == 0 else None

    if len(parts) == 1:
        return save_part(parts[0], folder)
    folder = Path(os.path.abspath(folder))
    draft = atomic.draft_of(folder)
    places = [draft, *(draft.parent / f".part-{index}" for index in range(1, len(parts)))]
    if ranks.rank == 0:
        shutil.rmtree(draft.parent, ignore_errors=True)
    for part, place in zip(parts, places, strict=True):
        save_part(part, place)
    with ranks.failing_together():
        if ranks.rank == 0:
            _join(places)
            atomic.publish(draft, folder, [file.name for file in folder.glob(_WEIGHT_FILES) if _is_ours(file)])
    return None


def _parts_of(model: nn.Module) -> list[dict[str, Any]]:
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
    for name, value in entries_of(model).items():
        parts.setdefault(part_of.get(id(value), 0), {})[name] = value
    return list(parts.values())


def _join(places: list[Path]) -> None:
    """Leave every weight file in the first place, with an index."""
    files = [file for place in places for file in sorted(place.glob(_WEIGHT_FILES))]
    weight_map: dict[str, str] = {}
    size = 0
    for number, file in enumerate(files, 1):
        shard = file.rename(places[0] / f"model-{number:05d}-of-{len(files):05d}.safetensors")
        with safe_open(shard, "pt") as weights:
            weight_map |= dict.fromkeys(weights.keys(), shard.name)
        size += shard.stat().st_size
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (places[0] / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", "utf-8")
    for place in places[1:]:
        shutil.rmtree(place)


def _is_ours(file: Path) -> bool:
    """An earlier save's weights, which `from_pretrained` might prefer."""
    return file.name == "model.safetensors" or file.match("model-?????-of-?????.safetensors")
