"""Hooks that give a Transformers model what it would have worked out from the whole sequence."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accelerate_kt.context_parallel.attention import is_plain_mask
from accelerate_kt.context_parallel.models import Call, arguments_by_name, core_of, position_limit
from accelerate_kt.context_parallel.split import IGNORED_LABEL, Split, shifted

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@torch.compiler.disable
def complete_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """Forward pre-hook: derive this rank's positions, mask and shifted labels from the whole sequence."""
    split = Split.active
    if split is None:
        return None
    given = arguments_by_name(module, args, kwargs)
    if split.placeholder_mask is not None and given.get("attention_mask") is split.placeholder_mask:
        return None  # a model around this one has done it
    model, tokens = core_of(module), given.get("input_ids", given.get("inputs_embeds"))
    if tokens is None or tokens.shape[1] != split.local_length or given.keys() & {"cache", "past_key_values"}:
        raise ValueError(
            "In a context parallel block the model takes this rank's tokens, and no cache. List `input_ids` in "
            "`buffers`, with 1 in `buffer_seq_dims`, and generate outside the block."
        )
    if "position_ids" in given:
        positions = split.whole_of("position_ids", given["position_ids"])
    else:
        positions = torch.arange(split.length, device=tokens.device)[None]
    _record_mask(split, model, given, positions)
    labels = _complete_labels(split, module, given)
    split.raise_on_all_ranks(_position_error(model, positions) or _ring_error(split, labels))

    # With a mask of ones, Transformers builds none, and does not take the gaps in this rank's positions for packing.
    if split.placeholder_mask is None:
        split.placeholder_mask = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    completed = {
        "position_ids": split.local_part(positions, -1),
        "attention_mask": split.placeholder_mask,
        "use_cache": False,
    }
    return (), given | completed


@torch.compiler.disable
def complete_loss(module: nn.Module, args: object, output: Any) -> Any:
    """Forward hook: average the loss over the ranks of the sequence, unless the caller gave `num_items_in_batch`."""
    split = Split.active
    if split is None:
        return None
    is_named = isinstance(output, Mapping)
    if is_named and isinstance(output.get("aux_loss"), Tensor) and not split.has_router_loss:
        raise NotImplementedError(
            f"The router loss of {type(module).__name__} would cover only one context parallel rank's tokens. Set "
            "`output_router_logits=False`."
        )
    if module not in split.modules_to_average:
        return None
    split.modules_to_average.remove(module)
    loss = split.all_reduce(output["loss"] if is_named else output[0]) / split.num_ranks
    if not is_named:
        return loss, *output[1:]
    output["loss"] = loss
    return output


def _record_mask(split: Split, model: "PreTrainedModel", given: dict[str, Any], positions: Tensor) -> None:
    """Store the whole sequence's padding mask, or its packing, in `split` for attention to use."""
    mask, document_ids = given.get("attention_mask"), None
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.ndim not in (2, 4) or mask.requires_grad:
            raise NotImplementedError("A context parallel `attention_mask` must be a constant 2-D or 4-D tensor.")
        mask = split.whole_of("attention_mask", mask)
    elif positions.ndim == 2 and not _would_cache(model, given):  # when Transformers looks for packing
        starts = positions.diff(prepend=positions[:, :1] - 1) != 1
        document_ids = starts.cumsum(-1) if starts.any() else None
    if split.placeholder_mask is not None and not (_same(mask, split.mask) and _same(document_ids, split.document_ids)):
        raise NotImplementedError(  # a checkpointed layer of the first call would be recomputed with the second's
            "Two calls in one context parallel block pad or pack differently. Give each its own block."
        )
    split.mask, split.document_ids = mask, document_ids


def _would_cache(model: "PreTrainedModel", given: dict[str, Any]) -> bool:
    if model.training and torch.is_grad_enabled() and getattr(model.base_model, "gradient_checkpointing", False):
        return False
    return given.get("use_cache", getattr(model.config.get_text_config(), "use_cache", False))


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and torch.equal(one, other))


def _complete_labels(split: Split, module: nn.Module, given: dict[str, Any]) -> Tensor | None:
    """Add `shift_labels` and `num_items_in_batch` to `given`, and return the whole sequence's shifted labels."""
    split.is_partial_loss = "num_items_in_batch" in given and split.sums_losses
    if "labels" not in given:
        return None
    if "shift_labels" in given:
        labels = split.whole_of("shift_labels", given["shift_labels"])
    elif given["labels"].ndim == 2:
        labels = shifted(split.whole_of("labels", given["labels"]))
    else:
        raise NotImplementedError("A context parallel model needs one label for each token, as a language model has.")
    given["shift_labels"] = split.local_part(labels, -1, IGNORED_LABEL)
    if "num_items_in_batch" not in given:
        given["num_items_in_batch"] = (labels != IGNORED_LABEL).sum() / split.num_ranks
        split.modules_to_average.add(module)
    return labels


def _position_error(model: "PreTrainedModel", positions: Tensor) -> str | None:
    limit = position_limit(model.config.get_text_config())
    if limit is None or positions.max() < limit:
        return None
    return (
        f"Past {limit} tokens this model's rotary embedding depends on the length, which a context parallel rank "
        "does not see. Use shorter sequences, or a fixed scaling such as YaRN."
    )


def _ring_error(split: Split, labels: Tensor | None) -> str | None:
    """Return why ring attention, which takes no mask, cannot run this batch. Padding on the right needs no mask."""
    if split.ring_attention is None:
        return None
    mask, start = split.mask, "On an accelerator, context parallel attention cannot take"
    if split.document_ids is not None:
        return f"{start} packed sequences. Put one sequence in each row, or set `cp_size` to 1."
    if mask is None:
        return None
    if mask.ndim == 4:
        return (
            None
            if is_plain_mask(mask, causal=True)
            else f"{start} a custom mask. Pass a 2-D mask, padded on the right."
        )
    is_real = mask.bool()
    if (is_real[:, 1:] & ~is_real[:, :-1]).any():
        return f'{start} padding before a real token. Set the tokenizer\'s `padding_side` to "right".'
    if labels is not None and (labels.to(mask.device)[~is_real] != IGNORED_LABEL).any():
        return f"{start} labels on padding. Set them to {IGNORED_LABEL}."
    return None
