"""`kt_trainable_experts`: training only some experts of a model, and finding the busiest ones."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from accelerate_kt.config import keys
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.moe.layers.base import ExpertLayer
from accelerate_kt.moe.layers.find import find_layers
from accelerate_kt.moe.layers.split import Split
from accelerate_kt.moe.layers.usage import load_of
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.utils.module_names import parameters_by_name


def numbered(layers: list[ExpertLayer]) -> dict[int, ExpertLayer]:
    """Key the layers by the last number in their names. If those are missing or repeat, they count from 0."""
    found = [re.findall(r"(?:^|\.)(\d+)(?=\.|$)", layer.name) for layer in layers]
    numbers = {int(each[-1]): layer for each, layer in zip(found, layers, strict=True) if each}
    return numbers if len(numbers) == len(layers) else dict(enumerate(layers))


def require_known(chosen: Mapping[int, list[int]], counts: Mapping[int, int]) -> None:
    """Raise unless a model has the `chosen` experts. `counts` has the number of experts in each of its layers."""
    for number, experts in chosen.items():
        if number not in counts:
            raise ValueError(
                f"`kt_trainable_experts` names layer {number}, which has no routed experts. Those are in the layers "
                f"{', '.join(map(str, counts))}."
            )
        if experts and experts[-1] >= counts[number]:
            raise ValueError(
                f"`kt_trainable_experts` names expert {experts[-1]} of layer {number}. Its experts are numbered from 0 "
                f"to {counts[number] - 1}."
            )


def choose_experts(model: nn.Module, settings: keys.Settings) -> None:
    """Freeze all of the model's experts but those in `kt_trainable_experts`, if that is set. Safe to repeat."""
    chosen, layers = settings.get(keys.TRAINABLE_EXPERTS), numbered(hosted_layers(model))
    if chosen is None or not layers or not any(parameter.requires_grad for parameter in model.parameters()):
        return
    require_known(chosen, {number: layer.num_experts for number, layer in layers.items()})
    for number, layer in layers.items():
        experts = chosen.get(number, [])
        if layer.chosen not in (None, experts):
            raise ValueError(f"An earlier `prepare` chose other experts of `{layer.name}`. Load the model again.")
        if experts and not layer.trains():
            raise ValueError(
                f"`kt_trainable_experts` names layer {number}, but nothing in `{layer.name}` has `requires_grad`. "
                "Unfreeze those experts, or put LoRA on them, before `prepare`."
            )
    for number, layer in layers.items():
        in_full = any(slot.parameter.requires_grad for slot in layer.slots() if not slot.is_adapter)
        layer.choose(chosen.get(number, []), in_full or layer.is_chosen_in_full)


Choice = list[tuple[str, int, list[int]]]  # each layer's name, its number of experts, and those that train in full


def choice_in_full(model: nn.Module) -> Choice:
    """Return the experts of a model that were chosen to train in full, or nothing if none were."""
    layers = hosted_layers(model)
    choice = [
        (layer.name, layer.num_experts, layer.chosen or [] if layer.is_chosen_in_full else []) for layer in layers
    ]
    return choice if any(experts for *_, experts in choice) else []


def mirror_choice(model: nn.Module, choice: Choice) -> None:
    """Hold a reference model's experts as its policy's are, so that both start equal and their parameters pair up."""
    layers = hosted_layers(model)
    is_alike = [(layer.name, layer.num_experts) for layer in layers] == [each[:2] for each in choice]
    has_adapters = any(slot.is_adapter for layer in layers for slot in layer.slots())
    if is_alike and not (has_adapters or has_chosen_experts(model)):
        for layer, (*_, experts) in zip(layers, choice, strict=True):
            layer.choose(experts, in_full=True)


def has_chosen_experts(model: nn.Module) -> bool:
    """Whether `kt_trainable_experts` has been applied to the model."""
    return any(layer.chosen is not None for layer in hosted_layers(model))


def named_splits(model: nn.Module) -> dict[str, tuple[str | None, Split]]:
    """Return each split, with its chosen part's name unless PEFT has removed that, by its frozen part's name."""
    splits = [split for layer in hosted_layers(model) for split in layer.splits.values()]
    names = {parameter: name for name, parameter in parameters_by_name(model).items()} if splits else {}
    return {names[split.frozen.parameter]: (names.get(split.chosen.parameter), split) for split in splits}


def with_whole_stacks(model: nn.Module, entries: dict[str, Any]) -> dict[str, Any]:
    """Turn entries as they are held, none of them sharded, into those of the stock model."""
    splits = named_splits(model)
    whole = {name: value for name, value in entries.items() if name not in splits}
    for frozen, (name, split) in splits.items():
        if name is not None and name in whole:
            whole[name] = split.selection.joined(entries.get(frozen, split.frozen.parameter), whole[name])
    return whole


def experts_in_share(share: float, num_experts: int) -> int:
    """Return how many experts a fraction of a layer's is, rounded up."""
    return math.ceil(round(share * num_experts, 6))  # or 0.07 of 100 would be 8


def busiest_experts(model: nn.Module, batches: Iterable[Any], share: float) -> dict[int, list[int]]:
    """Return the experts to which a model routes the most tokens, as a value for `kt_trainable_experts`.

    In a job with several ranks, every rank must call it. They add up their counts, and all get the same result.

    Args:
        model: A model with routed experts, before or after `prepare`. It runs in evaluation mode, without gradients.
        batches: Each is a mapping of the model's arguments, or a tensor of token ids.
        share: The fraction of each layer's experts to return, above 0 and at most 1. Their number is rounded up.
    """
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
        raise ValueError(f"`share` is {share!r}, but must be a fraction of the experts, above 0 and at most 1.")
    if isinstance(batches, Mapping):
        raise TypeError("`batches` is a single batch. Put it into a list.")
    layers = numbered(hosted_layers(model) or find_layers(model, keys.EXPERT_MODULES.from_environment()))
    if not layers:
        raise ValueError(f"No routed experts were found in {type(model).__name__}.")
    counts = {number: torch.zeros(layer.num_experts, device="cpu").long() for number, layer in layers.items()}
    device = getattr(model, "device", None) or next(model.parameters()).device
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for batch in batches:
            arguments = dict(batch) if isinstance(batch, Mapping) else {}
            with ExitStack() as hooks:
                for number, layer in layers.items():
                    count = functools.partial(_count, counts[number], arguments.get("attention_mask"))
                    hooks.enter_context(layer.watching_routing(count))
                model(*send_to_device(() if arguments else (batch,), device), **send_to_device(arguments, device))
    shares, busiest = Ranks().all_gather(counts), {}
    for number, layer in layers.items():
        total = torch.stack([each[number] for each in shares]).sum(0)
        if not total.any():
            raise ValueError(f"No token reached `{layer.name}`. Give `batches` that run the whole model.")
        kept = max(1, experts_in_share(share, layer.num_experts))
        busiest[number] = sorted(total.argsort(descending=True, stable=True)[:kept].tolist())
    return busiest


def _count(counts: Tensor, mask: object, topk_ids: Tensor) -> None:
    """Add `topk_ids` [tokens, top_k] to each expert's count, without the tokens that are padding."""
    ids = topk_ids.cpu()
    if isinstance(mask, Tensor) and mask.ndim == 2 and len(ids) == mask.numel():
        ids = ids[mask.cpu().flatten() != 0]
    counts += torch.from_numpy(load_of(ids.long(), len(counts)))
