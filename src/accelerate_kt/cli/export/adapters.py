"""Writing an adapter, for stock PEFT or for an inference server."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from accelerate_kt.cli.export.files import some_of, write_json
from accelerate_kt.cli.export.lora import (
    PROJECTION_NAMINGS,
    PROJECTIONS,
    GroupedLayer,
    Lora,
    ModuleListLayer,
    experts_by_layer,
    sites_of,
)
from accelerate_kt.cli.export.servers import Server
from accelerate_kt.cli.export.source import ADAPTER_CONFIG, PEFT_PREFIX
from accelerate_kt.cli.export.update import Update
from accelerate_kt.kt_kernel import fused_lora
from accelerate_kt.loading.layout import Layout
from accelerate_kt.utils.module_names import plain_name
from accelerate_kt.utils.weight_files import ADAPTER_WEIGHTS

_BLOCK = re.compile(r"((model\.|language_model\.){1,3}layers\.\d+\.\w+)\..+")  # of the language model, and no other


def write_peft(update: Update, folder: Path) -> str:
    """Write an adapter that stock PEFT loads, and return a description of it."""
    config = _adapter_config(update)
    if (update.source.folder / fused_lora.FUSED).exists():
        config |= _explicit_targets(update, config)
    tensors = {name: stored.read() for name, stored in update.copies.items()}
    resized = update.layout.base.uninitialized - update.copies.keys()
    for key, stored in update.source.tensors.items():
        if plain_name(key) in resized or (key.endswith("bias") and config.get("bias", "none") != "none"):
            tensors[key] = stored.read()
    _require_unchanged(update, but={plain_name(key) for key in tensors} - update.copies.keys() | resized)
    for site in sites_of(config, update.layout.model)[0]:
        lora = update.loras.get(site.parameter) or Lora.zero(
            update.layout.state[site.parameter].shape, site.is_transposed
        )
        if lora.rank > site.rank:
            raise ValueError(f"PEFT would give `{site.parameter}` a lower rank than it has. Use --to merged.")
        tensors |= zip(site.keys, lora.rescaled(site.rank, site.scale).flattened(), strict=True)
    _save_adapter(tensors, config, update, folder)
    return "a PEFT adapter"


def write_served(server: Server, update: Update, folder: Path) -> str:
    """Write an adapter in an inference server's layout, and return a description of it.

    All layers get one rank, and the scale is folded into B, because some servers read no more than that.
    """
    _adapter_config(update)
    if update.copies:
        raise _refusal(server, next(iter(update.copies)), "it loads no `modules_to_save`")
    layers = experts_by_layer(update.layout)
    routed = {name for experts in layers.values() for name in experts.parameters}
    modules = _dense_modules(
        server, update.layout, {name: lora for name, lora in update.loras.items() if name not in routed}
    )
    if routed & update.loras.keys():
        for number, experts in layers.items():  # servers want every layer, expert and projection, if only as zeros
            modules |= _expert_modules(server, number, experts, update.loras)
    _require_unchanged(update)
    rank, tensors = max(1, *(lora.rank for lora in modules.values())), dict[str, Tensor]()
    for module, lora in modules.items():
        a, b = lora.rescaled(rank, 1.0).flattened()
        tensors |= {f"{module}.lora_A.weight": a.float(), f"{module}.lora_B.weight": b.float()}
    targets = sorted({module.removesuffix(".base_layer").rpartition(".")[2] for module in modules})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "target_modules": targets}
    _save_adapter(tensors, config | {"r": rank, "lora_alpha": rank}, update, folder)
    return f"an adapter of rank {rank} for {server.title}"


def _adapter_config(update: Update) -> dict[str, Any]:
    if update.source.adapter is None:
        raise ValueError(f"{update.source.folder} holds a model's own weights, and no adapter. Use --to merged.")
    return dict(update.source.adapter)


def _require_unchanged(update: Update, but: Collection[str] = ()) -> None:
    """Raise if a whole weight that is not in `but` differs from the base's, since the adapter would lose that."""
    if changed := [name for name in update.changed_weights() if name not in but]:
        raise ValueError(
            f"{update.source.folder} differs from {update.layout.base.name} in {some_of(changed)}, and this kind of "
            "adapter cannot hold that. If that trained too, use --to merged. Else give the right --base."
        )


def _save_adapter(tensors: dict[str, Tensor], config: dict[str, Any], update: Update, folder: Path) -> None:
    """Write an adapter's weights and its configuration, which names the base model."""
    base = update.layout.base.name
    if base != update.source.base:
        config = config | {"revision": None}
    path = Path(base).expanduser()
    config = config | {
        "base_model_name_or_path": str(path.resolve()) if path.is_dir() else base,
        "inference_mode": True,
    }
    # Copies, since safetensors refuses tensors that share memory.
    tensors = {PEFT_PREFIX + key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    write_json(folder / ADAPTER_CONFIG, config)


def _explicit_targets(update: Update, config: dict[str, Any]) -> dict[str, Any]:
    """Return PEFT settings that name every LoRA. The configuration saved beside kt-kernel's file omits the experts."""
    modules, parameters, ranks, alphas = set(), set(), dict[str, int](), {}
    for name, lora in update.loras.items():
        path, _, leaf = name.rpartition(".")
        if leaf == "weight" and isinstance(update.layout.model.get_submodule(path), nn.Linear | nn.Embedding):
            # PEFT compares every module with every target, so ModuleList experts go by the end of their names.
            modules.add(target := re.sub(r".*\.(?=experts\.\d)", "", path))
        else:
            parameters.add(target := name)
        if (lora.rank, lora.scale) != (config["r"], config["lora_alpha"] / config["r"]):
            pattern = re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(target))
            ranks[pattern] = max(ranks.get(pattern, 0), lora.rank)
            alphas[pattern] = lora.scale * ranks[pattern]
    unset = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    targets = {"target_modules": sorted(modules), "target_parameters": sorted(parameters) or None}
    # PEFT has no dropout for grouped experts.
    return unset | targets | {"rank_pattern": ranks, "alpha_pattern": alphas, "use_rslora": False, "lora_dropout": 0.0}


def _dense_modules(server: Server, layout: Layout, loras: dict[str, Lora]) -> dict[str, Lora]:
    """Map the LoRA outside the experts to the server's module names. Layers fused with one of them get zeros."""
    modules = {}
    for name, lora in loras.items():
        key = layout.stored_name(name) or ""
        # Servers call Granite's router what most families do.
        module = re.sub(r"(?<=block_sparse_moe\.)router(\.layer)?$", "gate", key.removesuffix(".weight"))
        parent, _, leaf = module.rpartition(".")
        if not _BLOCK.fullmatch(module) or leaf not in server.layers or ".experts." in key or lora.is_transposed:
            raise _refusal(server, name, "it is not known to apply LoRA there")
        modules[module] = lora
        for sibling in next((group for group in server.fused if leaf in group), ()):
            if (stored := layout.base.tensors.get(f"{parent}.{sibling}.weight")) is None:
                raise _refusal(server, name, f"it fuses that layer with a `{sibling}`, and the model has none")
            modules.setdefault(f"{parent}.{sibling}", Lora.zero(stored.shape))
    return modules


def _expert_modules(
    server: Server, number: int, experts: GroupedLayer | ModuleListLayer, loras: dict[str, Lora]
) -> dict[str, Lora]:
    """Map the LoRA of one layer's experts to the server's module names."""
    layout, first = experts.layout, experts.parameters[0]
    architecture = (layout.base.config.get("architectures") or [""])[0]
    block = _BLOCK.fullmatch(layout.keys.get(first, [""])[0])
    path = f"{block[1]}.experts" if block else ""
    stored_names = _stored_projection_names(experts, path)
    if block and architecture in server.flat and isinstance(experts, GroupedLayer):
        return dict(zip((f"{path}.base_layer", path), experts.fused(loras), strict=True))
    is_known = block and (stored_names or architecture in server.stacked) and architecture not in server.flat
    if not is_known or (server.experts_path and not path.endswith(".mlp.experts")):
        raise _refusal(server, first, f"it is not known to apply LoRA to the experts of {architecture}")
    path = server.experts_path.format(number) if server.experts_path else path
    return {
        f"{path}.{expert}.{role}": lora._replace(a=lora.a[expert], b=lora.b[expert])
        for role, lora in zip(
            (server.keeps_projection_names and stored_names) or PROJECTIONS, experts.split(loras), strict=True
        )
        for expert in range(len(lora.a))
    }


def _stored_projection_names(experts: GroupedLayer | ModuleListLayer, path: str) -> tuple[str, ...] | None:
    """Return the names of an expert's projections in the base's files, or None if the files stack the experts."""
    stored = experts.layout.base.tensors
    return next(
        (names for names in PROJECTION_NAMINGS if all(f"{path}.0.{name}.weight" in stored for name in names)), None
    )


def _refusal(server: Server, name: str, cause: str) -> ValueError:
    return ValueError(f"{server.title} cannot serve the change to `{name}`: {cause}. Use --to merged.")
