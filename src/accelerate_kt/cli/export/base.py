"""The base model's files, with quantized weights seen as the bf16 ones that they stand for."""

import glob
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accelerate_kt.cli.export.files import read_json, tensors_in
from accelerate_kt.loading.files import Tensors, dequantized, first_unreadable
from accelerate_kt.loading.hub import folder_of
from accelerate_kt.quantization.registry import format_of
from accelerate_kt.utils.weight_files import SAFE, read_index

COMPANIONS = ["*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt", "LICENSE*"]
_REMEDY = "Give the unquantized model as --base."


@dataclass(frozen=True)
class Base:
    name: str
    folder: Path
    config: dict[str, Any]  # of the decoded model
    tensors: Tensors
    overrides: dict[str, Any] = field(default_factory=dict)  # settings in which the trained model differs
    blank: frozenset[str] = frozenset()  # the parameters that this gave a new shape, and no values


def open_base(name: str, revision: str | None) -> Base:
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
    quantized = [part.pop("quantization_config", None) for part in sections(config)]
    if settings := next(filter(None, quantized), None):
        try:
            tensors = dequantized(tensors, format_of(settings), torch.bfloat16, _REMEDY)
        except ValueError as error:
            raise ValueError(f"The quantization of {name} is not supported: {error}. {_REMEDY}") from error
        for part in sections(config):
            part |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in part}
    if key := first_unreadable(tensors):
        raise ValueError(f"`{key}` in {name} belongs to a quantization that is not supported. {_REMEDY}")
    return Base(name, folder, config, tensors)


def sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A multimodal model's settings may be in either."""
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
