"""The experts' LoRA as kt-kernel saves it, in a file of its own beside PEFT's."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from accelerate_kt.cli.export.files import mapped, read_json
from accelerate_kt.cli.export.lora import Lora
from accelerate_kt.utils.log import announce

FUSED = "fused_expert_lora.safetensors"
_MANIFEST = "kt_adapter_manifest.json"
_NAMES = [f"{role}_lora_{factor}" for role in ("gate", "up", "down") for factor in "ab"]


def refuse_what_is_not_read(folder: Path) -> None:
    if (folder / "kt_full_experts.index.json").exists():
        raise ValueError(
            f"{folder} has experts that kt-kernel trained in full, in kt_full_experts.index.json, and those cannot be "
            "exported. Load it with transformers-kt."
        )
    if (folder / _MANIFEST).exists() and not (folder / FUSED).exists():
        raise ValueError(f"{folder} has {_MANIFEST}, but not {FUSED} with the experts' LoRA. Restore that file.")


def fused_loras(folder: Path, config: dict[str, Any]) -> dict[int, tuple[Lora, Lora, Lora]]:
    """Gate, up and down, by layer."""
    if not (path := folder / FUSED).exists():
        return {}
    layers: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, stored in mapped(path).items():
        found = re.fullmatch(r"layers\.(\d+)\.experts\.(\w+)", key)
        if found is None or found[2] not in _NAMES or len(stored.shape) != 3:
            raise ValueError(f"{path} has `{key}`, which is no factor of the experts' LoRA. Use kt-kernel's own file.")
        layers[int(found[1])][found[2]] = stored.read()
    rank, alpha = _rank_and_alpha(folder, config)
    loras = {}
    for number, factors in layers.items():
        if absent := [name for name in _NAMES if name not in factors]:
            raise ValueError(f"{path} lacks `layers.{number}.experts.{absent[0]}`. Restore it from a good copy.")
        gate, up, down = (
            Lora(factors[a], factors[b], alpha / rank) for a, b in zip(_NAMES[::2], _NAMES[1::2], strict=True)
        )
        if any(lora.rank != rank or lora.a.shape[1] != rank for lora in (gate, up, down)):
            raise ValueError(f"{path} does not have the rank {rank} that its folder gives. Restore its {_MANIFEST}.")
        loras[number] = gate, up, down
    return loras


def _rank_and_alpha(folder: Path, config: dict[str, Any]) -> tuple[int, float]:
    """kt-kernel has its own, and ignores PEFT's patterns and rsLoRA."""
    if not (folder / _MANIFEST).exists():
        announce(f"{folder} has no {_MANIFEST}, so the experts are taken to have PEFT's `r` and `lora_alpha`.")
        return config["r"], config["lora_alpha"]
    match read_json(folder / _MANIFEST):
        case {"version": 1, "status": "ready", "lora": {"rank": int(rank), "alpha": int(alpha) | float(alpha)}}:
            return rank, alpha
    raise ValueError(f"{folder / _MANIFEST} is not a finished manifest of version 1. Export another checkpoint.")
