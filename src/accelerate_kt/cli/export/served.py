"""An adapter in a server's layout. It has one rank, and its scale is in B, since that is all that some of them read."""

import re
from pathlib import Path

from torch import Tensor

from accelerate_kt.cli.export.adapter import adapter_config, require_unchanged, save_adapter
from accelerate_kt.cli.export.experts import ROLES, SPELLINGS, Listed, Stacked, experts_by_layer
from accelerate_kt.cli.export.lora import Lora
from accelerate_kt.cli.export.servers import Server
from accelerate_kt.cli.export.update import Update
from accelerate_kt.loading.layout import Layout

_BLOCK = re.compile(r"((model\.|language_model\.){1,3}layers\.\d+\.\w+)\..+")  # of the language model, and no other


def write_served(server: Server, update: Update, folder: Path) -> str:
    adapter_config(update)
    if update.copies:
        raise _refusal(server, next(iter(update.copies)), "it loads no `modules_to_save`")
    layers = experts_by_layer(update.layout)
    routed = {name for experts in layers.values() for name in experts.parameters}
    modules = _dense(server, update.layout, {name: lora for name, lora in update.loras.items() if name not in routed})
    if routed & update.loras.keys():
        for number, experts in layers.items():  # servers want every layer, expert and projection, if only as zeros
            modules |= _experts(server, number, experts, update.loras)
    require_unchanged(update)
    rank, tensors = max(1, *(lora.rank for lora in modules.values())), dict[str, Tensor]()
    for module, lora in modules.items():
        a, b = lora.fitted(rank, 1.0).flattened()
        tensors |= {f"{module}.lora_A.weight": a.float(), f"{module}.lora_B.weight": b.float()}
    targets = sorted({module.removesuffix(".base_layer").rpartition(".")[2] for module in modules})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "target_modules": targets}
    save_adapter(tensors, config | {"r": rank, "lora_alpha": rank}, update, folder)
    return f"an adapter of rank {rank} for {server.title}"


def _dense(server: Server, layout: Layout, loras: dict[str, Lora]) -> dict[str, Lora]:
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


def _experts(server: Server, number: int, experts: Stacked | Listed, loras: dict[str, Lora]) -> dict[str, Lora]:
    layout, first = experts.layout, experts.parameters[0]
    architecture = (layout.base.config.get("architectures") or [""])[0]
    block = _BLOCK.fullmatch(layout.keys.get(first, [""])[0])
    path = f"{block[1]}.experts" if block else ""
    spelling = _spelling(experts, path)
    if block and architecture in server.flat and isinstance(experts, Stacked):
        return dict(zip((f"{path}.base_layer", path), experts.whole(loras), strict=True))
    is_known = block and (spelling or architecture in server.stacked) and architecture not in server.flat
    if not is_known or (server.experts_path and not path.endswith(".mlp.experts")):
        raise _refusal(server, first, f"it is not known to apply LoRA to the experts of {architecture}")
    path = server.experts_path.format(number) if server.experts_path else path
    return {
        f"{path}.{expert}.{role}": lora._replace(a=lora.a[expert], b=lora.b[expert])
        for role, lora in zip((server.keeps_spelling and spelling) or ROLES, experts.split(loras), strict=True)
        for expert in range(len(lora.a))
    }


def _spelling(experts: Stacked | Listed, path: str) -> tuple[str, ...] | None:
    """How the base's files name an expert's projections, if they have a tensor for each."""
    stored = experts.layout.base.tensors
    return next((names for names in SPELLINGS if all(f"{path}.0.{name}.weight" in stored for name in names)), None)


def _refusal(server: Server, name: str, cause: str) -> ValueError:
    return ValueError(f"{server.title} cannot serve the change to `{name}`: {cause}. Use --to merged.")
