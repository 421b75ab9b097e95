"""Matching the source's tensors to the base, to find what training changed."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from accelerate_kt.cli.export.base import Base, fit_base, meta_model_for, misfits_in
from accelerate_kt.cli.export.files import MERGE_IN_PEFT, OTHER_BASE, some_of
from accelerate_kt.cli.export.lora import Lora, experts_by_layer, require_plain_lora, sites_of
from accelerate_kt.cli.export.source import Source, joined
from accelerate_kt.kt_kernel import fused_lora
from accelerate_kt.loading.files import Tensors
from accelerate_kt.loading.layout import Layout
from accelerate_kt.utils.digest import digest_of, local_parts
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.module_names import parameters_by_name, plain_name


@dataclass
class Update:
    """What training changed, by the model's parameter names."""

    source: Source
    layout: Layout
    loras: dict[str, Lora] = field(default_factory=dict)
    copies: Tensors = field(default_factory=dict)  # `modules_to_save`, which a tied weight does not share
    weights: Tensors = field(default_factory=dict)  # the model's own, whether they changed or not

    def changed_weights(self) -> list[str]:
        """Return the names in `weights` whose values differ from the base's."""
        names = tqdm(self.weights, "Comparing with the base", unit="tensor", leave=False, delay=1)
        return [n for n in names if not _is_same(self.weights[n].read(), self.layout.read(n))]


def read_update(source: Source, base: Base) -> Update:
    """Match every tensor of the source to a parameter of the base, or raise a `ValueError`."""
    if source.adapter is not None:
        require_plain_lora(source.adapter)
    shapes = {key: stored.shape for key, stored in source.tensors.items()}
    shapes |= {key: selection.whole_shape(shapes[key]) for key, selection in source.chosen.items()}
    model = meta_model_for(base, shapes, source.is_as_stored)
    if (misfits := misfits_in(model, shapes)) and (fitted := fit_base(base, source, misfits)) is not base:
        base, model = fitted, meta_model_for(fitted, shapes, source.is_as_stored)
    update = Update(source, Layout(base, model, MERGE_IN_PEFT))
    rest = dict(source.tensors)
    if source.adapter is not None:
        _take_adapter(update, rest, source.adapter)
    for key, stored in rest.items():
        if key in source.chosen:
            stored = joined(source.chosen[key], functools.partial(update.layout.read, plain_name(key)), stored)
        update.weights[plain_name(key)] = stored
    for name, stored in (*update.weights.items(), *update.copies.items()):
        _require_fit(update, name, stored.shape)
    for name, lora in update.loras.items():
        rows, columns = lora.b.shape[-2], lora.a.shape[-1]
        _require_fit(update, name, (*lora.a.shape[:-2], *((columns, rows) if lora.is_transposed else (rows, columns))))
        if not (lora.a.isfinite().all() and lora.b.isfinite().all()):
            raise ValueError(f"The LoRA of `{name}` has NaN or infinite values. Export an earlier checkpoint.")
    if not (update.loras or update.copies or update.weights):
        raise ValueError(f"{source.folder} holds no tensors. Export another checkpoint.")
    _require_values(update)
    _require_same_base(source, update.layout)
    if source.adapter is None:
        _announce_gaps(update)
    return update


def _require_values(update: Update) -> None:
    """Check that the source has the values of a new head or a resized embedding, which the base lacks."""
    layout = update.layout
    for name in sorted(layout.base.uninitialized & layout.state.keys() - update.copies.keys()):
        if update.weights.keys().isdisjoint(layout.ties[id(layout.state[name])]):
            raise ValueError(
                f"{update.source.folder} trained with a resized vocabulary or a new head, but lacks `{name}`. Save it "
                "with `save_embedding_layers=True`, or with that module in `modules_to_save`."
            )


def _announce_gaps(update: Update) -> None:
    """Say which parameters a whole model lacks, other than the frozen ones that its checkpoint left out."""
    parameters = parameters_by_name(update.layout.model)
    known = {parameters[name] for name in (*update.weights, *update.source.left_out) if name in parameters}
    if gaps := [name for name, parameter in parameters.items() if parameter not in known]:
        announce(f"{update.source.folder} lacks {some_of(gaps)}. They are taken from the base.")


def _take_adapter(update: Update, rest: Tensors, config: dict[str, Any]) -> None:
    """Move the LoRA factors and the `modules_to_save` from `rest` into the update."""
    folder, layers = update.source.folder, experts_by_layer(update.layout)
    fused = fused_lora.read_fused_lora(folder, config)
    if fused and fused.keys() != layers.keys():
        raise ValueError(
            f"{fused_lora.FUSED} has LoRA for the layers {sorted(fused)}, and {update.layout.base.name} has gated "
            f"experts in {sorted(layers)}. {OTHER_BASE}"
        )
    for number, factors in fused.items():
        projections = [Lora(*each) for each in factors]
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


def _require_fit(update: Update, name: str, shape: tuple[int, ...]) -> None:
    layout = update.layout
    if not layout.keys_of(name):
        raise ValueError(f"`{name}` from {update.source.folder} has no place in {layout.base.name}. {OTHER_BASE}")
    if shape != (wanted := layout.state[name].shape):
        raise ValueError(
            f"`{name}` has the shape {list(shape)} in {update.source.folder}, and {list(wanted)} in "
            f"{layout.base.name}. {OTHER_BASE}"
        )


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal, apart from the dtype that the model was loaded in."""
    return torch.equal(first.to(second.dtype), second) or torch.equal(first, second.to(first.dtype))


def _require_same_base(source: Source, layout: Layout) -> None:
    """Check the base against the digests that a checkpoint keeps of the frozen weights that it leaves out."""
    digests = {plain_name(key): digest for key, digest in source.left_out.items() if ".original_module." not in key}
    if not all(map(layout.keys_of, digests)):
        layout = Layout(layout.base, meta_model_for(layout.base, dict.fromkeys(digests)), MERGE_IN_PEFT)
    names = tqdm(digests, "Checking the base", unit="tensor", leave=False, delay=1)
    differing = [name for name in names if not _has_digest(layout, name, digests[name])]
    if differing and len(differing) < len(digests) and set(differing) == _quantizable(layout) & digests.keys():
        announce("The base matches, but for its linear layers. Those are taken to have been quantized for training.")
    elif differing:
        was = f" It was `{source.base}`." if source.base else ""
        raise ValueError(
            f"{source.folder} trained on another base than {layout.base.name}: they differ in {some_of(differing)}. "
            f"{OTHER_BASE}{was}"
        )


def _has_digest(layout: Layout, name: str, digest: int) -> bool:
    if not layout.keys_of(name):
        return False
    value = layout.read(name)
    # Digests round to bf16, which does not undo having been loaded in fp16.
    return any(digest_of([local_parts(value.to(dtype))]) == digest for dtype in (value.dtype, torch.float16))


def _quantizable(layout: Layout) -> set[str]:
    """Return the weights that bitsandbytes quantizes on loading, whose digests are those of the packed bytes."""
    linear = [path for path, module in layout.model.named_modules() if type(module) is nn.Linear]
    return {f"{path}.weight" for path in linear if not path.endswith("lm_head")}
