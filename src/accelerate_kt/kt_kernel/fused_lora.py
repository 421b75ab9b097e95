"""Reading the experts' LoRA as kt-kernel saves it, in a file of its own beside PEFT's."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from accelerate_kt.utils.log import announce

FUSED = "fused_expert_lora.safetensors"
_MANIFEST = "kt_adapter_manifest.json"
_NAMES = [f"{projection}_lora_{factor}" for projection in ("gate", "up", "down") for factor in "ab"]
Loaded = TypeVar("Loaded")


class Factors(NamedTuple):
    """The LoRA of one projection of all of a layer's experts."""

    a: Tensor  # [experts, rank, in]
    b: Tensor  # [experts, out, rank]
    scale: float


def require_exportable(folder: Path) -> None:
    """Refuse a folder of kt-kernel's from which an export would miss what the experts learned."""
    if (folder / "kt_full_experts.index.json").exists():
        raise ValueError(
            f"{folder} has experts that kt-kernel trained in full, in kt_full_experts.index.json, and those cannot be "
            "exported. Load it with transformers-kt."
        )
    if (folder / _MANIFEST).exists() and not (folder / FUSED).exists():
        raise ValueError(f"{folder} has {_MANIFEST}, but not {FUSED} with the experts' LoRA. Restore that file.")


def read_fused_lora(folder: Path, peft_config: dict[str, Any]) -> dict[int, list[Factors]]:
    """Read the factors of the gate, up and down projections by layer number. Empty if the folder has no such file."""
    if not (path := folder / FUSED).exists():
        return {}
    layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in _read(path, load_file).items():
        found = re.fullmatch(r"layers\.(\d+)\.experts\.(\w+)", key)
        if found is None or found[2] not in _NAMES or tensor.ndim != 3:
            raise ValueError(f"{path} has `{key}`, which is no factor of the experts' LoRA. Use kt-kernel's own file.")
        layers[int(found[1])][found[2]] = tensor
    rank, alpha = _rank_and_alpha(folder, peft_config)
    factors = {}
    for number, tensors in layers.items():
        if absent := [name for name in _NAMES if name not in tensors]:
            raise ValueError(f"{path} lacks `layers.{number}.experts.{absent[0]}`. Restore it from a good copy.")
        pairs = [(tensors[a], tensors[b]) for a, b in zip(_NAMES[::2], _NAMES[1::2], strict=True)]
        if any(a.shape[1] != rank or b.shape[2] != rank for a, b in pairs):
            raise ValueError(f"{path} does not have the rank {rank} that its folder gives. Restore its {_MANIFEST}.")
        factors[number] = [Factors(a, b, alpha / rank) for a, b in pairs]
    return factors


def _rank_and_alpha(folder: Path, peft_config: dict[str, Any]) -> tuple[int, float]:
    """Read the rank and alpha from kt-kernel's manifest. kt-kernel ignores PEFT's patterns and rsLoRA."""
    if not (folder / _MANIFEST).exists():
        announce(f"{folder} has no {_MANIFEST}, so the experts are taken to have PEFT's `r` and `lora_alpha`.")
        return peft_config["r"], peft_config["lora_alpha"]
    match _read(folder / _MANIFEST, lambda path: json.loads(path.read_bytes())):
        case {"version": 1, "status": "ready", "lora": {"rank": int(rank), "alpha": int(alpha) | float(alpha)}}:
            return rank, alpha
    raise ValueError(f"{folder / _MANIFEST} is not a finished manifest of version 1. Export another checkpoint.")


def _read(path: Path, load: Callable[[Path], Loaded]) -> Loaded:
    try:
        return load(path)
    except (SafetensorError, OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {str(error).rstrip('.')}. Restore it from a good copy.") from error
