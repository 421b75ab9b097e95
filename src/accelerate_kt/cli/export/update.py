"""What training changed, by the model's parameters. Every tensor of the source must find its place in the base."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from accelerate_kt.cli.export.base import Base
from accelerate_kt.cli.export.experts import experts_by_layer
from accelerate_kt.cli.export.lora import Lora
from accelerate_kt.cli.export.messages import MERGE_IN_PEFT, OTHER_BASE, some_of
from accelerate_kt.cli.export.outline import misfits_in, outline_for
from accelerate_kt.cli.export.reshaped import reshaped
from accelerate_kt.cli.export.same_base import require_same_base
from accelerate_kt.cli.export.sites import require_plain_lora, sites_of
from accelerate_kt.cli.export.source import Source
from accelerate_kt.kt_kernel import fused_lora
from accelerate_kt.loading.files import Tensors
from accelerate_kt.loading.layout import Layout
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.module_names import parameters_by_name, plain_name


@dataclass
class Update:
    source: Source
    layout: Layout
    loras: dict[str, Lora] = field(default_factory=dict)
    copies: Tensors = field(default_factory=dict)  # `modules_to_save`, which a tied weight does not share
    weights: Tensors = field(default_factory=dict)  # the model's own, whether they changed or not

    def changed_weights(self) -> list[str]:
        names = tqdm(self.weights, "Comparing with the base", unit="tensor", leave=False, delay=1)
        return [n for n in names if not _is_same(self.weights[n].read(), self.layout.read(n))]


def read_update(source: Source, base: Base) -> Update:
    if source.adapter is not None:
        require_plain_lora(source.adapter)
    shapes = {key: stored.shape for key, stored in source.tensors.items()}
    model = outline_for(base, shapes, source.is_as_stored)
    if (misfits := misfits_in(model, shapes)) and (fitted := reshaped(base, source, misfits)) is not base:
        base, model = fitted, outline_for(fitted, shapes, source.is_as_stored)
    update = Update(source, Layout(base, model, MERGE_IN_PEFT))
    rest = dict(source.tensors)
    if source.adapter is not None:
        _take_adapter(update, rest, source.adapter)
    for key, stored in rest.items():
        update.weights[plain_name(key)] = stored
    for name, stored in (*update.weights.items(), *update.copies.items()):
        _require_place(update, name, stored.shape)
    for name, lora in update.loras.items():
        rows, columns = lora.b.shape[-2], lora.a.shape[-1]
        _require_place(
            update, name, (*lora.a.shape[:-2], *((columns, rows) if lora.is_transposed else (rows, columns)))
        )
        if not (lora.a.isfinite().all() and lora.b.isfinite().all()):
            raise ValueError(f"The LoRA of `{name}` has NaN or infinite values. Export an earlier checkpoint.")
    if not (update.loras or update.copies or update.weights):
        raise ValueError(f"{source.folder} holds no tensors. Export another checkpoint.")
    _require_values(update)
    require_same_base(source, update.layout)
    if source.adapter is None:
        _announce_gaps(update)
    return update


def _require_values(update: Update) -> None:
    """The base has none for a new head or a resized embedding."""
    layout = update.layout
    for name in sorted(layout.base.blank & layout.state.keys() - update.copies.keys()):
        if update.weights.keys().isdisjoint(layout.ties[id(layout.state[name])]):
            raise ValueError(
                f"{update.source.folder} trained with a resized vocabulary or a new head, but lacks `{name}`. Save it "
                "with `save_embedding_layers=True`, or with that module in `modules_to_save`."
            )


def _announce_gaps(update: Update) -> None:
    """A whole model should lack only the frozen weights that its checkpoint says it left out."""
    parameters = parameters_by_name(update.layout.model)
    known = {parameters[name] for name in (*update.weights, *update.source.left_out) if name in parameters}
    if gaps := [name for name, parameter in parameters.items() if parameter not in known]:
        announce(f"{update.source.folder} lacks {some_of(gaps)}. They are taken from the base.")


def _take_adapter(update: Update, rest: Tensors, config: dict[str, Any]) -> None:
    folder, layers = update.source.folder, experts_by_layer(update.layout)
    fused = fused_lora.fused_loras(folder, config)
    if fused and fused.keys() != layers.keys():
        raise ValueError(
            f"{fused_lora.FUSED} has LoRA for the layers {sorted(fused)}, and {update.layout.base.name} has gated "
            f"experts in {sorted(layers)}. {OTHER_BASE}"
        )
    for number, projections in fused.items():
        wanted = [(lora.a.shape[::2], lora.b.shape[:2]) for lora in layers[number].split({})]
        if [(lora.a.shape[::2], lora.b.shape[:2]) for lora in projections] != wanted:
            raise ValueError(f"{fused_lora.FUSED} does not fit the experts of layer {number}. {OTHER_BASE}")
        update.loras |= layers[number].join(projections)
    sites, saved = sites_of(config, update.layout.model, as_trained=True) if rest or not fused else ([], [])
    sites = [site for site in sites if site.parameter not in update.loras]
    if absent := [key for key in (*(key for site in sites for key in site.keys), *saved) if key not in rest]:
        raise ValueError(
            f"{folder} lacks {some_of(absent)}, which its configuration calls for on {update.layout.base.name}. "
            f"Either it was not saved whole, or it trained on another model. {OTHER_BASE}"
        )
    for site in sites:
        for key, shape in zip(site.keys, site.shapes, strict=True):
            if rest[key].shape != shape:
                raise ValueError(
                    f"`{key}` has the shape {list(rest[key].shape)}, but {update.layout.base.name} and the adapter's "
                    f"configuration call for {list(shape)}. {OTHER_BASE}"
                )
        update.loras[site.parameter] = site.lora(*(rest.pop(key).read() for key in site.keys))
    update.copies = {name: rest.pop(name) for name in saved}


def _require_place(update: Update, name: str, shape: tuple[int, ...]) -> None:
    layout = update.layout
    if not layout.keys_of(name):
        raise ValueError(f"`{name}` from {update.source.folder} has no place in {layout.base.name}. {OTHER_BASE}")
    if shape != (wanted := layout.state[name].shape):
        raise ValueError(
            f"`{name}` has the shape {list(shape)} in {update.source.folder}, and {list(wanted)} in "
            f"{layout.base.name}. {OTHER_BASE}"
        )


def _is_same(first: Tensor, second: Tensor) -> bool:
    """But for the type that the model was loaded in."""
    return torch.equal(first.to(second.dtype), second) or torch.equal(first, second.to(first.dtype))
