"""The base with the update in it, under the base's own names, written one shard at a time."""

import functools
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm
from transformers.core_model_loading import dot_natural_key

from accelerate_kt.cli.export.base import sections
from accelerate_kt.cli.export.companions import copy_companions, trained_config
from accelerate_kt.cli.export.files import write_json
from accelerate_kt.cli.export.lora import Lora
from accelerate_kt.cli.export.outline import AsStored
from accelerate_kt.cli.export.update import Update
from accelerate_kt.loading.files import Stored, Tensors
from accelerate_kt.loading.layout import Layout, Part
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.weight_files import SAFE

_LARGEST_SHARD = 2 * 10**9


class Change(NamedTuple):
    weight: Stored | None
    lora: Lora | None


def write_merged(update: Update, folder: Path) -> str:
    layout, config = update.layout, trained_config(update.layout.base, update.source.folder)
    changes = _changes(update)
    # By parameter, so that the experts which are stacked in one follow each other.
    keys = sorted(layout.base.tensors, key=lambda key: dot_natural_key([*layout.parameters_in(key), key][0]))
    tensors = {
        key: layout.base.tensors[key]._replace(read=functools.partial(_merged, layout, key, changes)) for key in keys
    }
    tensors |= _untied(update, changes, config)
    size = sum(stored.nbytes for stored in tensors.values())
    if size > (free := shutil.disk_usage(folder).free):
        raise ValueError(f"The merged model takes {size / 1e9:,.1f} GB, and its disk has {free / 1e9:,.1f}. Make room.")
    largest = max((f.stat().st_size for f in layout.base.folder.glob("*.safetensors")), default=_LARGEST_SHARD)
    copy_companions(layout.base, update.source.folder, folder)
    _write_shards(tensors, folder, min(largest, _LARGEST_SHARD))
    write_json(folder / "config.json", config)
    return f"a merged model of {tqdm.format_sizeof(size, 'B')}"


def _changes(update: Update) -> dict[str, Change]:
    """A file may have a tied weight under just one of its names, and that stands for the others."""
    first = {id(update.layout.state[name]): stored for name, stored in update.weights.items()}
    changes = {
        name: Change(
            update.copies.get(name) or update.weights.get(name) or first.get(id(value)), update.loras.get(name)
        )
        for name, value in update.layout.state.items()
    }
    return {name: change for name, change in changes.items() if change.weight or change.lora}


def _merged(layout: Layout, key: str, changes: dict[str, Change]) -> Tensor:
    tensor = layout.base.tensors[key].read()
    if not any(name in changes for name in layout.parameters_in(key)):
        return tensor
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    for part in layout.parts(key):
        if part.parameter in changes:
            _apply(changes[part.parameter], part, tensor[part.stored_rows].view(-1))
    return tensor


def _apply(change: Change, part: Part, stored: Tensor) -> None:
    weight, lora = change
    values = weight.read()[part.rows].flatten()[part.positions] if weight else stored[part.stored_positions]
    if lora:
        values = values + lora.delta(part.rows).flatten()[part.positions]
    values = values.to(stored.dtype)
    if not _is_finite(values) and _is_finite(stored[part.stored_positions]):  # some buffers hold infinities on purpose
        raise ValueError(
            f"`{part.parameter}` would be NaN or infinite in {stored.dtype}. Export an earlier checkpoint."
        )
    stored[part.stored_positions] = values


def _is_finite(values: Tensor) -> bool:
    return not values.numel() or all(extreme.isfinite() for extreme in values.aminmax())


def _untied(update: Update, changes: dict[str, Change], config: dict[str, Any]) -> Tensors:
    """An adapter may change the embedding and not the head that is tied to it. Then each needs its own tensor."""
    layout, added = update.layout, {}
    _refuse_unknown_ties(update)

    def final(name: str) -> Tensor:
        (key,) = layout.keys_of(name)
        return _merged(layout, key, dict.fromkeys(layout.parameters_in(key), changes[name]) if name in changes else {})

    for names in layout.ties.values():
        if (
            len(names) == 1
            or not changes.keys() & names
            or all(torch.equal(final(names[0]), final(n)) for n in names[1:])
        ):
            continue
        model: Any = layout.model
        if len(names) > 2 or layout.state[names[0]] is not model.get_input_embeddings().weight:
            raise ValueError(f"{names} are tied, and would differ. Use PEFT's `ensure_weight_tying`, or --to peft.")
        announce(f"{names} were tied, and now differ. The merged model has both.")
        for part in sections(config):
            part["tie_word_embeddings"] = False
        for name in (name for name in names if name not in layout.keys):
            stored = layout.base.tensors[layout.keys_of(name)[0]]
            added[name] = stored._replace(read=functools.partial(final, name))
    return added


def _refuse_unknown_ties(update: Update) -> None:
    """Without the model's class, the only sign of a tied head is that the files have no tensor for it."""
    if isinstance(update.layout.model, AsStored):
        vocabulary = sections(update.layout.base.config)[-1].get("vocab_size")
        tables = [name for name, value in update.layout.state.items() if value.ndim == 2 and len(value) == vocabulary]
        if len(tables) == 1 and tables[0] in {*update.loras, *update.copies}:
            raise ValueError(f"Merging into `{tables[0]}` would also change a head that is tied to it. Use --to peft.")


def _write_shards(tensors: Tensors, folder: Path, limit: int) -> None:
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda stored: stored.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=limit,
    )
    with tqdm(desc="Merging", total=split.metadata["total_size"], unit="B", unit_scale=True) as progress:
        for file, keys in split.filename_to_tensors.items():
            shard = {}
            for key in keys:
                shard[key] = tensors[key].read()
                progress.update(tensors[key].nbytes)
            save_file(shard, folder / file, {"format": "pt"})
    if split.is_sharded:
        write_json(folder / SAFE.index_file, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
