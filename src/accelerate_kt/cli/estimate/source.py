"""The model to estimate, on the meta device. Only `config.json` is read."""

from typing import Any

from torch import nn

from accelerate_kt.loading.hub import config_file, config_in, meta_models


def read_config(model: str) -> Any:
    config = config_in(config_file(model))
    return config


def build(config: Any) -> nn.Module:
    if (model := next(meta_models(config), None)) is None:
        raise ValueError(f"Transformers cannot build this {config.model_type}: it is no causal language model.")
    return model
