"""An adapter that stock PEFT loads."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from accelerate_kt.cli.export.files import write_json
from accelerate_kt.cli.export.lora import Lora
from accelerate_kt.cli.export.messages import some_of
from accelerate_kt.cli.export.sites import sites_of
from accelerate_kt.cli.export.source import ADAPTER_CONFIG, PEFT_PREFIX
from accelerate_kt.cli.export.update import Update
from accelerate_kt.kt_kernel import fused_lora
from accelerate_kt.utils.module_names import plain_name
from accelerate_kt.utils.weight_files import ADAPTER_WEIGHTS


def write_peft(update: Update, folder: Path) -> str:
    config = adapter_config(update)
    if (update.source.folder / fused_lora.FUSED).exists():
        config |= _targets(update, config)
    tensors = {name: stored.read() for name, stored in update.copies.items()}
    resized = update.layout.base.blank - update.copies.keys()
    for key, stored in update.source.tensors.items():
        if plain_name(key) in resized or (key.endswith("bias") and config.get("bias", "none") != "none"):
            tensors[key] = stored.read()
    require_unchanged(update, but={plain_name(key) for key in tensors} - update.copies.keys() | resized)
    for site in sites_of(config, update.layout.model)[0]:
        lora = update.loras.get(site.parameter) or Lora.zero(
            update.layout.state[site.parameter].shape, site.is_transposed
        )
        if lora.rank > site.rank:
            raise ValueError(f"PEFT would give `{site.parameter}` a lower rank than it has. Use --to merged.")
        tensors |= zip(site.keys, lora.fitted(site.rank, site.scale).flattened(), strict=True)
    save_adapter(tensors, config, update, folder)
    return "a PEFT adapter"


def adapter_config(update: Update) -> dict[str, Any]:
    if update.source.adapter is None:
        raise ValueError(f"{update.source.folder} holds a model's own weights, and no adapter. Use --to merged.")
    return dict(update.source.adapter)


def require_unchanged(update: Update, but: Collection[str] = ()) -> None:
    if changed := [name for name in update.changed_weights() if name not in but]:
        raise ValueError(
            f"{update.source.folder} differs from {update.layout.base.name} in {some_of(changed)}, and this kind of "
            "adapter has no room for that. If that trained too, use --to merged. Else give the right --base."
        )


def save_adapter(tensors: dict[str, Tensor], config: dict[str, Any], update: Update, folder: Path) -> None:
    base = update.layout.base.name
    if base != update.source.base:
        config = config | {"revision": None}
    place = Path(base).expanduser()
    config = config | {
        "base_model_name_or_path": str(place.resolve()) if place.is_dir() else base,
        "inference_mode": True,
    }
    # Copies, since safetensors refuses tensors that share memory.
    tensors = {PEFT_PREFIX + key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    write_json(folder / ADAPTER_CONFIG, config)


def _targets(update: Update, config: dict[str, Any]) -> dict[str, Any]:
    """Settings that name every LoRA, since the earlier stack's leave out the experts."""
    modules, parameters, ranks, alphas = set(), set(), dict[str, int](), {}
    for name, lora in update.loras.items():
        path, _, leaf = name.rpartition(".")
        if leaf == "weight" and isinstance(update.layout.model.get_submodule(path), nn.Linear | nn.Embedding):
            # PEFT compares every module with every target, so listed experts go by the end of their names.
            modules.add(target := re.sub(r".*\.(?=experts\.\d)", "", path))
        else:
            parameters.add(target := name)
        if (lora.rank, lora.scale) != (config["r"], config["lora_alpha"] / config["r"]):
            pattern = re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(target))
            ranks[pattern] = max(ranks.get(pattern, 0), lora.rank)
            alphas[pattern] = lora.scale * ranks[pattern]
    unset = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    targets = {"target_modules": sorted(modules), "target_parameters": sorted(parameters) or None}
    # PEFT has no dropout for stacked experts.
    return unset | targets | {"rank_pattern": ranks, "alpha_pattern": alphas, "use_rslora": False, "lora_dropout": 0.0}
