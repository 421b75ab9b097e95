"""The base model: its files, and its architecture on the meta device, fitted to the model that was trained."""

import copy
import dataclasses
import functools
import glob
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from accelerate_kt.cli.export.files import read_json, tensors_in
from accelerate_kt.cli.export.source import Source
from accelerate_kt.loading.files import StoredTensor, Tensors, decoded, first_unreadable
from accelerate_kt.loading.hub import CONFIG, config_in, folder_of, is_known, meta_models
from accelerate_kt.loading.layout import Layout
from accelerate_kt.loading.llama4 import stacked
from accelerate_kt.utils.module_names import plain_name
from accelerate_kt.utils.weight_files import SAFE, read_index

COMPANIONS = ["*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt", "LICENSE*"]
_REMEDY = "Give the unquantized model as --base."

_FACTOR = re.compile(r"\.lora_\w+(\.weight)?$")

Shapes = Mapping[str, torch.Size]
_HEADS: dict[str, Any] = {  # by PEFT's `task_type`
    "SEQ_CLS": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "TOKEN_CLS": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}


@dataclass(frozen=True)
class Base:
    """A base model's configuration and tensors. Quantized weights are dequantized to bf16 as they are read."""

    name: str
    folder: Path
    config: dict[str, Any]  # of the dequantized model
    tensors: Tensors
    overrides: dict[str, Any] = field(default_factory=dict)  # settings in which the trained model differs
    uninitialized: frozenset[str] = frozenset()  # parameters that are new or resized, and so have no values


class StoredModel(nn.Module):
    """A module tree on the meta device whose parameters are named exactly as the base's files name them.

    It serves for remote code, which is never run, for a family from before Transformers grouped its experts, and for
    what `save_pretrained` wrote.
    """

    def __init__(self, base: Base) -> None:
        super().__init__()
        depth = config_sections(base.config)[-1].get("num_hidden_layers", torch.inf)
        for key, stored in sorted(base.tensors.items(), key=lambda item: not item[0].endswith(".weight")):
            if (layer := re.match(r"model\.layers\.(\d+)\.", key)) and int(layer[1]) >= depth:
                continue  # for speculative decoding, and not part of the model that trains
            *path, leaf = key.split(".")
            module: nn.Module = self
            for index, name in enumerate(path, 1):
                if name not in module._modules:
                    is_matrix = index == len(path) and leaf == "weight" and len(stored.shape) == 2
                    module._modules[name] = _meta_layer(name, stored.shape) if is_matrix else nn.Module()
                module = module.get_submodule(name)
            module._parameters[leaf] = nn.Parameter(torch.empty(stored.shape, device="meta"))


def open_base(name: str, revision: str | None) -> Base:
    """Open the base model in a folder or on the Hub, without reading its weights."""
    try:
        folder = folder_of(name, revision, [SAFE.single, *COMPANIONS])
    except ValueError as error:
        raise ValueError(f"The base model {error} Say where it is with --base.") from error
    weights = next((folder / file for file in (SAFE.single, SAFE.index_file) if (folder / file).exists()), None)
    if weights is None or not (folder / "config.json").exists():
        raise ValueError(f"{folder} needs config.json and {SAFE.single}, or its shards. Give another --base.")
    if weights.name == SAFE.index_file and not Path(name).expanduser().is_dir():
        # A snapshot's folder is named after its commit.
        folder_of(name, folder.name, sorted(set(map(glob.escape, read_index(weights).values()))))
    config, tensors = read_json(folder / "config.json"), tensors_in(weights)
    quantized = [part.pop("quantization_config", None) for part in config_sections(config)]
    try:
        tensors, format = decoded(tensors, next(filter(None, quantized), {}), torch.bfloat16, _REMEDY)
        tensors = stacked(tensors, config.get("model_type")) if format else tensors
    except ValueError as error:
        raise ValueError(f"The quantization of {name} is not supported: {error}. {_REMEDY}") from error
    for part in config_sections(config) if format else ():
        part |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in part}
        part.pop("expert_dtype", None)
    if key := first_unreadable(tensors):
        raise ValueError(f"`{key}` in {name} belongs to a quantization that is not supported. {_REMEDY}")
    return Base(name, folder, config, tensors)


def config_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the configuration and its `text_config`, if any. A multimodal model's settings may be in either."""
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]


def meta_model_for(base: Base, shapes: Mapping[str, torch.Size | None], prefers_stored: bool = False) -> nn.Module:
    """Build the model that was trained on the meta device, to get the names that its checkpoint uses.

    Of the base's possible architectures, this is the first that has every tensor in `shapes`, or else the nearest.
    """
    nearest = []
    for model in _candidate_models(base, prefers_stored):
        modules, state = dict(model.named_modules(remove_duplicate=False)), model.state_dict()
        unmatched = 0
        for key, shape in shapes.items():
            name = plain_name(key)
            if _FACTOR.search(name):
                unmatched += _FACTOR.sub("", name) not in modules
            else:
                unmatched += name not in state or shape not in (None, state[name].shape)
        if not unmatched:
            return model
        nearest.append((unmatched, model))
    return min(nearest, key=lambda pair: pair[0])[1]


def misfits_in(model: nn.Module, shapes: Mapping[str, torch.Size]) -> dict[str, torch.Size]:
    """Return the weights, other than LoRA factors, that the model lacks or has in another shape."""
    state, weights = model.state_dict(), {plain_name(key): shape for key, shape in shapes.items()}
    return {
        name: shape
        for name, shape in weights.items()
        if not _FACTOR.search(name) and (name not in state or state[name].shape != shape)
    }


def fit_base(base: Base, source: Source, misfits: Shapes) -> Base:
    """Fit the base to a model that trained with a resized vocabulary or a classification head.

    New and resized tensors hold zeros. Returns `base` itself if no such change explains all the `misfits`.
    """
    if not is_known(base.config):
        return base
    models = list(meta_models(_config_of(base)))
    tables = {name for model in models for name in _vocabulary_tables(model)}
    vocabulary = [{"vocab_size": misfits[name][0]} for name in sorted(tables & misfits.keys()) if misfits[name]]
    rest = {name: shape for name, shape in misfits.items() if name not in tables}
    for head in _classifier_overrides(base, source, rest) if rest else [{}]:
        candidate = dataclasses.replace(base, overrides=next(iter(vocabulary), {}) | head)
        for model in meta_models(_config_of(candidate)):
            state = model.state_dict()
            if all(name in state and state[name].shape == shape for name, shape in misfits.items()):
                return _with_new_tensors(candidate, Layout(base, models[0]), Layout(base, model), source)
    return base


def _meta_layer(name: str, shape: torch.Size) -> nn.Module:
    rows, columns = shape
    return nn.Embedding(rows, columns, device="meta") if "embed" in name else nn.Linear(columns, rows, False, "meta")


def _config_of(base: Base) -> transformers.PreTrainedConfig:
    config = config_in(base.folder / CONFIG)
    for name, value in base.overrides.items():
        setattr(config.get_text_config() if name == "vocab_size" else config, name, value)
    return config


def _candidate_models(base: Base, prefers_stored: bool) -> Iterator[nn.Module]:
    if prefers_stored:
        yield StoredModel(base)
    if is_known(base.config):
        yield from meta_models(_config_of(base))
    if not prefers_stored:
        yield StoredModel(base)


def _vocabulary_tables(model: Any) -> list[str]:
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return [f"{path}.weight" for path, module in model.named_modules() if module in tables]


def _classifier_overrides(base: Base, source: Source, misfits: Shapes) -> Iterator[dict[str, Any]]:
    """Yield the configuration overrides of each classifier that the source could be."""
    kind, tasks = type(_config_of(base)), list(_HEADS)
    if source.adapter is not None and not source.adapter.get("modules_to_save"):
        tasks = [task for task in tasks if task == source.adapter.get("task_type")]
    tasks.sort(key=lambda task: task != (source.adapter or {}).get("task_type"))
    names = [_HEADS[task][kind].__name__ for task in tasks if kind in _HEADS[task]]
    if source.adapter is None and (source.folder / CONFIG).exists():
        names = [name for name in names if name in (read_json(source.folder / CONFIG).get("architectures") or names)]
    for name in names:
        for labels in sorted({shape[0] for shape in misfits.values() if len(shape) == 2}):
            yield {"architectures": [name], "num_labels": labels}


def _with_new_tensors(base: Base, before: Layout, after: Layout, source: Source) -> Base:
    """Change the base's tensors and configuration from the model of `before` to that of `after`."""
    tensors, config, uninitialized = dict(base.tensors), copy.deepcopy(base.config), set()
    dtype = max(tensors.values(), key=lambda stored: stored.nbytes).dtype
    for name, value in after.state.items():
        key = after.stored_name(name)
        is_new = isinstance(value, nn.Parameter) and not after.keys_of(name) and name not in before.state
        if is_new or (key is not None and base.tensors[key].shape != value.shape):
            zeros = functools.partial(torch.zeros, value.shape, dtype=dtype)
            tensors[key or name] = StoredTensor(value.shape, dtype, zeros)
            uninitialized.add(name)
    if "vocab_size" in base.overrides:
        for part in config_sections(config):
            if "vocab_size" in part or part is config_sections(config)[-1]:
                part["vocab_size"] = base.overrides["vocab_size"]
    if "architectures" in base.overrides:
        tensors = {key: t for key, t in tensors.items() if after.parameters_in(key) or not before.parameters_in(key)}
        labels = [f"LABEL_{number}" for number in range(base.overrides["num_labels"])]
        config.pop("num_labels", None)
        config |= {"architectures": base.overrides["architectures"], "id2label": dict(enumerate(labels))}
        config["label2id"] = {label: number for number, label in enumerate(labels)}
        if (padding := _padding_token(source)) is not None:  # a classifier reads the last token that is not this one
            config_sections(config)[-1]["pad_token_id"] = padding
    return dataclasses.replace(base, config=config, tensors=tensors, uninitialized=frozenset(uninitialized))


def _padding_token(source: Source) -> int | None:
    if (source.folder / CONFIG).exists() or not (source.folder / "tokenizer_config.json").exists():
        return None
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    return tokenizer.pad_token_id
