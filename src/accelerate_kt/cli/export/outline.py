"""The model that was trained, without any weights. Its names are the ones that a checkpoint or an adapter uses."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from accelerate_kt.cli.export.base import Base, sections
from accelerate_kt.loading.hub import CONFIG, config_in, meta_models
from accelerate_kt.utils.module_names import plain_name

_FACTOR = re.compile(r"\.lora_\w+(\.weight)?$")


class AsStored(nn.Module):
    """Modules named after the base's own tensors.

    That fits remote code, which is never run, a family from before Transformers stacked its experts, and what
    `save_pretrained` wrote.
    """

    def __init__(self, base: Base) -> None:
        super().__init__()
        depth = sections(base.config)[-1].get("num_hidden_layers", torch.inf)
        for key, stored in sorted(base.tensors.items(), key=lambda item: not item[0].endswith(".weight")):
            if (layer := re.match(r"model\.layers\.(\d+)\.", key)) and int(layer[1]) >= depth:
                continue  # for speculative decoding, and not part of the model that trains
            *path, leaf = key.split(".")
            module: nn.Module = self
            for index, name in enumerate(path, 1):
                if name not in module._modules:
                    is_matrix = index == len(path) and leaf == "weight" and len(stored.shape) == 2
                    module._modules[name] = _layer(name, stored.shape) if is_matrix else nn.Module()
                module = module.get_submodule(name)
            module._parameters[leaf] = nn.Parameter(torch.empty(stored.shape, device="meta"))


def _layer(name: str, shape: torch.Size) -> nn.Module:
    rows, columns = shape
    return nn.Embedding(rows, columns, device="meta") if "embed" in name else nn.Linear(columns, rows, False, "meta")


def outline_for(base: Base, shapes: Mapping[str, torch.Size | None], prefers_stored: bool = False) -> nn.Module:
    """The first of the base's possible models in which every tensor has a place, or else the nearest."""
    nearest = []
    for model in _candidates(base, prefers_stored):
        modules, state = dict(model.named_modules(remove_duplicate=False)), model.state_dict()
        strays = 0
        for key, shape in shapes.items():
            name = plain_name(key)
            if _FACTOR.search(name):
                strays += _FACTOR.sub("", name) not in modules
            else:
                strays += name not in state or shape not in (None, state[name].shape)
        if not strays:
            return model
        nearest.append((strays, model))
    return min(nearest, key=lambda pair: pair[0])[1]


def misfits_in(model: nn.Module, shapes: Mapping[str, torch.Size]) -> dict[str, torch.Size]:
    """Select the whole weights for which the model has no place of their shape."""
    state, weights = model.state_dict(), {plain_name(key): shape for key, shape in shapes.items()}
    return {
        name: shape
        for name, shape in weights.items()
        if not _FACTOR.search(name) and (name not in state or state[name].shape != shape)
    }


def config_of(base: Base) -> Any:
    config = config_in(base.folder / CONFIG)
    for name, value in base.overrides.items():
        setattr(config.get_text_config() if name == "vocab_size" else config, name, value)
    return config


def _candidates(base: Base, prefers_stored: bool) -> Iterator[nn.Module]:
    if prefers_stored:
        yield AsStored(base)
    if base.config.get("model_type") in transformers.CONFIG_MAPPING:
        yield from meta_models(config_of(base))
    if not prefers_stored:
        yield AsStored(base)
