"""Writing the base with the update merged in, one shard at a time, with its configuration and tokenizer."""

import copy
import functools
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm
from transformers.core_model_loading import dot_natural_key

from accelerate_kt.cli.export.base import COMPANIONS, Base, StoredModel, config_sections
from accelerate_kt.cli.export.files import OTHER_BASE, read_json, write_json
from accelerate_kt.cli.export.lora import Lora
from accelerate_kt.cli.export.update import Update
from accelerate_kt.loading.files import StoredTensor, Tensors
from accelerate_kt.loading.hub import CONFIG, MODELOPT_CONFIG, config_in, is_known
from accelerate_kt.loading.layout import Layout, Part
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.weight_files import SAFE

_LARGEST_SHARD = 2 * 10**9

_TOKENIZER_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"]
_TOKENIZER = [*_TOKENIZER_SETTINGS, "tokenizer*", "vocab.*", "merges.txt"]
_NOT_COPIED = ["*.index.json", "adapter_config.json", "kt_*.json", "trainer_state.json", MODELOPT_CONFIG]
# These describe the files, or only the training run.
_SETTINGS_KEPT_FROM_BASE = {
    *("architectures", "auto_map", "dtype", "quantization_config", "tie_word_embeddings", "transformers_version"),
    *("_name_or_path", "use_cache", "output_router_logits"),
}


class Change(NamedTuple):
    """What training did to one parameter: a new value, a LoRA to add, or both."""

    weight: StoredTensor | None
    lora: Lora | None


def write_merged(update: Update, folder: Path) -> str:
    """Write the merged model under the base's own tensor names, and return a description of it."""
    layout, config = update.layout, _trained_config(update.layout.base, update.source.folder)
    changes = _changes(update)
    # By parameter, so that the experts which are stacked in one follow each other.
    keys = sorted(layout.base.tensors, key=lambda key: dot_natural_key([*layout.parameters_in(key), key][0]))
    tensors = {
        key: layout.base.tensors[key]._replace(read=functools.partial(_read_merged, layout, key, changes))
        for key in keys
    }
    tensors |= _untie_changed(update, changes, config)
    size = sum(stored.nbytes for stored in tensors.values())
    if size > (free := shutil.disk_usage(folder).free):
        raise ValueError(f"The merged model takes {size / 1e9:,.1f} GB, and its disk has {free / 1e9:,.1f}. Free some.")
    largest = max((f.stat().st_size for f in layout.base.folder.glob("*.safetensors")), default=_LARGEST_SHARD)
    _copy_companions(layout.base, update.source.folder, folder)
    _write_shards(tensors, folder, min(largest, _LARGEST_SHARD))
    write_json(folder / "config.json", config)
    return f"a merged model of {tqdm.format_sizeof(size, 'B')}"


def _changes(update: Update) -> dict[str, Change]:
    """Collect each parameter's change. A tied weight that was saved under one name changes its other names too."""
    first = {id(update.layout.state[name]): stored for name, stored in update.weights.items()}
    changes = {
        name: Change(
            update.copies.get(name) or update.weights.get(name) or first.get(id(value)), update.loras.get(name)
        )
        for name, value in update.layout.state.items()
    }
    return {name: change for name, change in changes.items() if change.weight or change.lora}


def _read_merged(layout: Layout, key: str, changes: dict[str, Change]) -> Tensor:
    """Read one tensor of the base's files, and apply the changes of the parameters that it holds."""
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


def _untie_changed(update: Update, changes: dict[str, Change], config: dict[str, Any]) -> Tensors:
    """Return the extra tensors for tied weights that now differ, and switch tying off in `config`.

    An adapter may change the embedding and not the head that is tied to it.
    """
    layout, added = update.layout, {}
    _refuse_unknown_ties(update)

    def final(name: str) -> Tensor:
        (key,) = layout.keys_of(name)
        return _read_merged(
            layout, key, dict.fromkeys(layout.parameters_in(key), changes[name]) if name in changes else {}
        )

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
        for part in config_sections(config):
            part["tie_word_embeddings"] = False
        for name in (name for name in names if name not in layout.keys):
            stored = layout.base.tensors[layout.keys_of(name)[0]]
            added[name] = stored._replace(read=functools.partial(final, name))
    return added


def _refuse_unknown_ties(update: Update) -> None:
    """Refuse to merge into an embedding that may be tied to the head, when the model's class is unknown.

    The only sign of a tied head is then that the files have no tensor for it.
    """
    if isinstance(update.layout.model, StoredModel):
        vocabulary = config_sections(update.layout.base.config)[-1].get("vocab_size")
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


def _trained_config(base: Base, source: Path) -> dict[str, Any]:
    """Return the base's configuration, updated with the settings that the source trained with.

    A setting such as `rope_theta` changes the logits without changing any tensor.
    """
    config = copy.deepcopy(base.config)
    if not (source / "config.json").exists():
        return config
    own, now = read_json(source / "config.json"), _with_defaults(source)
    # Of a multimodal model, the text part alone may have trained.
    pairs = list(zip(config_sections(config), config_sections(_with_defaults(base.folder)), strict=False))
    while pairs and pairs[0][1].get("model_type") != now.get("model_type"):
        del pairs[0]
    if not pairs:
        raise ValueError(f"{source} is a `{now.get('model_type')}` model, and {base.name} is not. {OTHER_BASE}")
    for (section, before), written, after in zip(pairs, config_sections(own), config_sections(now), strict=False):
        names = [name for name in written if name not in _SETTINGS_KEPT_FROM_BASE and not name.endswith("_config")]
        if changed := [name for name in names if after.get(name) != before.get(name)]:
            announce(f"Taking {', '.join(changed)} from {source / 'config.json'}, which differs from the base's.")
            section |= {name: written[name] for name in changed}
        for name in ("rope_theta", "rope_scaling") if "rope_parameters" in changed else ():
            section.pop(name, None)  # its older spelling
    return config


def _with_defaults(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    return config_in(folder / CONFIG).to_dict() if is_known(config) else config


def _copy_companions(base: Base, source: Path, folder: Path) -> None:
    """Copy the tokenizer and the other small files from the base, or from the source where it has its own."""
    stale = _files_matching(base.folder, _NOT_COPIED)
    files = {name: file for name, file in _files_matching(base.folder, COMPANIONS).items() if name not in stale}
    if (source / "tokenizer_config.json").exists():
        outdated = _files_matching(base.folder, _TOKENIZER_SETTINGS)
        files = {name: file for name, file in files.items() if name not in outdated} | _files_matching(
            source, _TOKENIZER
        )
    for name, file in (files | _files_matching(source, ["generation_config.json"])).items():
        _require_no_outside_link(file)
        shutil.copyfile(file, folder / name)


def _require_no_outside_link(file: Path) -> None:
    """Refuse a link that leads out of the model's folder, since it could get any file of this machine published.

    Links into the Hub's cache are allowed, and so are links to the folder that holds the model's weights.
    """
    target = file.resolve()
    weights = [path.resolve() for path in file.parent.glob("*.safetensors") if path.is_file()]
    homes = {file.parent.resolve(), *(path.parent for path in weights if path.suffix == ".safetensors")}
    if target.parent not in homes and not ("blobs" in target.parts and re.fullmatch("[0-9a-f]{40,64}", target.name)):
        raise ValueError(
            f"{file} is a link to {target}, outside the model's folder. Remove it, or copy the file there."
        )


def _files_matching(folder: Path, patterns: list[str]) -> dict[str, Path]:
    return {file.name: file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
