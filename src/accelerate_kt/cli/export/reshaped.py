"""Fitting the base to a model that trained with a resized vocabulary, or with a classification head."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from accelerate_kt.cli.export.base import Base, sections
from accelerate_kt.cli.export.files import read_json
from accelerate_kt.cli.export.outline import config_of
from accelerate_kt.cli.export.source import Source
from accelerate_kt.loading.files import Stored
from accelerate_kt.loading.hub import CONFIG, meta_models
from accelerate_kt.loading.layout import Layout

Shapes = Mapping[str, torch.Size]
_HEADS: dict[str, Any] = {  # by PEFT's `task_type`
    "SEQ_CLS": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "TOKEN_CLS": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}


def reshaped(base: Base, source: Source, misfits: Shapes) -> Base:
    """Return a base with a place for each of the source's `misfits`, or else `base` itself. New places hold zeros."""
    if base.config.get("model_type") not in transformers.CONFIG_MAPPING:
        return base
    models = list(meta_models(config_of(base)))
    tables = {name for model in models for name in _vocabulary_tables(model)}
    vocabulary = [{"vocab_size": misfits[name][0]} for name in sorted(tables & misfits.keys()) if misfits[name]]
    rest = {name: shape for name, shape in misfits.items() if name not in tables}
    for head in _heads(base, source, rest) if rest else [{}]:
        candidate = dataclasses.replace(base, overrides=next(iter(vocabulary), {}) | head)
        for model in meta_models(config_of(candidate)):
            state = model.state_dict()
            if all(name in state and state[name].shape == shape for name, shape in misfits.items()):
                return _with_places(candidate, Layout(base, models[0]), Layout(base, model), source)
    return base


def _vocabulary_tables(model: Any) -> list[str]:
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return [f"{path}.weight" for path, module in model.named_modules() if module in tables]


def _heads(base: Base, source: Source, misfits: Shapes) -> Iterator[dict[str, Any]]:
    """The settings of each classifier that the source could be."""
    kind, tasks = type(config_of(base)), list(_HEADS)
    if source.adapter is not None and not source.adapter.get("modules_to_save"):
        tasks = [task for task in tasks if task == source.adapter.get("task_type")]
    tasks.sort(key=lambda task: task != (source.adapter or {}).get("task_type"))
    names = [_HEADS[task][kind].__name__ for task in tasks if kind in _HEADS[task]]
    if source.adapter is None and (source.folder / CONFIG).exists():
        names = [name for name in names if name in (read_json(source.folder / CONFIG).get("architectures") or names)]
    for name in names:
        for labels in sorted({shape[0] for shape in misfits.values() if len(shape) == 2}):
            yield {"architectures": [name], "num_labels": labels}


def _with_places(base: Base, before: Layout, after: Layout, source: Source) -> Base:
    tensors, config, blank = dict(base.tensors), copy.deepcopy(base.config), set()
    dtype = max(tensors.values(), key=lambda stored: stored.nbytes).dtype
    for name, value in after.state.items():
        key = after.stored_name(name)
        is_new = isinstance(value, nn.Parameter) and not after.keys_of(name) and name not in before.state
        if is_new or (key is not None and base.tensors[key].shape != value.shape):
            zeros = functools.partial(torch.zeros, value.shape, dtype=dtype)
            tensors[key or name] = Stored(value.shape, dtype, zeros)
            blank.add(name)
    if "vocab_size" in base.overrides:
        for part in sections(config):
            if "vocab_size" in part or part is sections(config)[-1]:
                part["vocab_size"] = base.overrides["vocab_size"]
    if "architectures" in base.overrides:
        tensors = {key: t for key, t in tensors.items() if after.parameters_in(key) or not before.parameters_in(key)}
        labels = [f"LABEL_{number}" for number in range(base.overrides["num_labels"])]
        config.pop("num_labels", None)
        config |= {"architectures": base.overrides["architectures"], "id2label": dict(enumerate(labels))}
        config["label2id"] = {label: number for number, label in enumerate(labels)}
        if (padding := _padding_token(source)) is not None:  # a classifier reads the last token that is not this one
            sections(config)[-1]["pad_token_id"] = padding
    return dataclasses.replace(base, config=config, tensors=tensors, blank=frozenset(blank))


def _padding_token(source: Source) -> int | None:
    if (source.folder / CONFIG).exists() or not (source.folder / "tokenizer_config.json").exists():
        return None
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    return tokenizer.pad_token_id
