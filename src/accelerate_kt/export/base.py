"""The base model's files, with quantised weights seen as the bf16 ones that they stand for."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.export.files import Stored, Tensors, read_json, tensors_in
from accelerate_kt.formats.choice import format_of
from accelerate_kt.formats.format import Format
from accelerate_kt.pretrained import folder_of
from accelerate_kt.weight_files import SAFE

COMPANIONS = ["*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt", "LICENSE*"]
_UNREAD = ("_scale_inv", "weight_scale", "weight_packed", "weight_zero_point", "weight_g_idx", "input_scale", "_blocks")
_REMEDY = "Give the unquantised model as --base."


@dataclass(frozen=True)
class Base:
    name: str
    folder: Path
    config: dict[str, Any]  # of the decoded model
    tensors: Tensors


def open_base(name: str, revision: str | None) -> Base:
    try:
        folder = folder_of(name, revision, ["model*.safetensors", *COMPANIONS])
    except ValueError as error:
        raise ValueError(f"The base model {error} Say where it is with --base.") from error
    weights = next((folder / file for file in (SAFE.single, SAFE.index_file) if (folder / file).exists()), None)
    if weights is None or not (folder / "config.json").exists():
        raise ValueError(f"{folder} needs config.json and {SAFE.single}, or its shards. Give another --base.")
    config, tensors = read_json(folder / "config.json"), tensors_in(weights)
    quantised = [part.pop("quantization_config", None) for part in sections(config)]
    if settings := next(filter(None, quantised), None):
        try:
            tensors = _decoded(tensors, format_of(settings))
        except ValueError as error:
            raise ValueError(f"The quantisation of {name} is not supported: {error}. {_REMEDY}") from error
        for part in sections(config):
            part |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in part}
    for key, stored in tensors.items():
        if key.endswith(_UNREAD) or (
            stored.dtype.itemsize == 1 and len(stored.shape) > 1 and stored.dtype != torch.bool
        ):
            raise ValueError(f"`{key}` in {name} belongs to a quantisation that is not supported. {_REMEDY}")
    return Base(name, folder, config, tensors)


def sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A multimodal model's settings may be in either."""
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]


def _decoded(tensors: Tensors, kind: Format) -> Tensors:
    decoded = dict(tensors)
    for name in [key.removesuffix(kind.suffixes[-1]) for key in tensors if key.endswith(kind.suffixes[-1])]:
        if absent := [name + suffix for suffix in kind.suffixes if name + suffix not in tensors]:
            raise ValueError(f"`{absent[0]}` is missing")
        parts = [decoded.pop(name + suffix) for suffix in kind.suffixes]
        if parts[0].dtype not in kind.dtypes:
            raise ValueError(f"`{name}` is stored as {parts[0].dtype}")
        read = functools.partial(_decode, kind, name, parts)
        decoded[name] = Stored(torch.Size(kind.shape(parts[0].shape)), torch.bfloat16, read)
    return decoded


def _decode(kind: Format, name: str, parts: list[Stored]) -> Tensor:
    try:
        return kind.decode(*(part.read() for part in parts))
    except ValueError as error:
        raise ValueError(f"The base's `{name}` cannot be decoded: {error}. {_REMEDY}") from error
