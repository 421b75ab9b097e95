"""What `scaled_dot_product_attention` does inside the context."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_kt.context_parallel.split import Split
from accelerate_kt.patches.instances import CONTEXT_PARALLEL_ATTENTION

local_attention = F.scaled_dot_product_attention


@torch.compiler.disable
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Attend from this rank's queries to the whole sequence, by ring attention or by all-gathering keys and values.

    `query`, `key`, `value` and the result are [batch, heads, local_length, head_dim].
    """
    split = Split.active
    assert split is not None
    is_causal = checked_causality(split, query, key, attn_mask, is_causal)
    if split.ring_attention is not None:
        return _ring_attention(split, query, key, value, dropout_p=dropout_p, is_causal=is_causal, **options)
    # In one exchange, so that the backward pass has one too, whichever of the two needs a gradient.
    both = split.all_gather(torch.cat([key, value], -1), key.ndim - 2)
    keys, values = both.split([key.shape[-1], value.shape[-1]], -1)
    bias = _bias(split, is_causal, query.dtype)
    return local_attention(query, keys.to(key.dtype), values.to(value.dtype), bias, dropout_p, **options)


def checked_causality(split: Split, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """Return whether an attention call is causal, or raise if it cannot span the ranks."""
    is_recomputing = torch._C._current_graph_task_id() != -1  # a checkpointed layer, in the backward pass
    if not (split.running_forwards or is_recomputing):
        raise NotImplementedError(
            "Attention ran in the context parallel block outside a prepared model, so its positions and masks are "
            "unknown. Call the model that `prepare` returned, not its `forward` or a part of it."
        )
    if not query.shape[-2] == key.shape[-2] == split.local_length:
        raise NotImplementedError(
            f"This rank has {split.local_length} tokens of the context parallel sequence, but attention got "
            f"{query.shape[-2]} queries and {key.shape[-2]} keys. List the model's input in `buffers`. Caches, virtual "
            "tokens, images and cross-attention are not supported."
        )
    if mask is None:
        return is_causal
    # Under torch.compile, Transformers spells out even the plainest mask. In any other model a window that is wider
    # than this rank's part would look just the same.
    if split.placeholder_mask is not None:
        if is_plain_mask(mask, causal=True):
            return True
        if is_plain_mask(mask, causal=False):
            return False
    raise NotImplementedError(
        "The model makes its own attention mask or bias, and a context parallel rank cannot extend that to the other "
        "ranks' tokens. Call `scaled_dot_product_attention` with `is_causal=True` and no `attn_mask`, and pad on the "
        "right."
    )


def is_plain_mask(mask: Tensor, causal: bool) -> bool:
    """Whether a [..., tokens, tokens] mask hides exactly the future (if `causal`), or else nothing."""
    visible = torch.ones(mask.shape[-1], mask.shape[-1], dtype=torch.bool, device=mask.device)
    visible = visible.tril() if causal else visible
    if mask.is_floating_point():
        return not mask.requires_grad and bool(torch.where(visible, mask == 0, mask < -1e3).all())
    return bool((mask == visible).all())


def _bias(split: Split, is_causal: bool, dtype: torch.dtype) -> Tensor:
    """Return this rank's rows of the mask, [..., local_length, length], to add to the attention scores.

    A boolean mask would be converted by every layer, and each copy saved for the backward pass.
    """
    if (is_causal, dtype) in split.biases:
        return split.biases[is_causal, dtype]
    rows, mask = split.token_indices.clamp(max=split.length - 1), split.mask
    if mask is not None and mask.ndim == 4:
        visible = mask.expand(-1, -1, split.length, -1)[:, :, rows]
    else:
        visible = (torch.arange(split.length) <= rows[:, None]) | (not is_causal)
        if mask is not None:
            visible = visible & mask.bool()[:, None, None]
        if split.document_ids is not None:
            visible = visible & (split.document_ids[:, None, rows, None] == split.document_ids[:, None, None])
    bias = visible if visible.is_floating_point() else torch.where(visible, 0.0, -torch.inf)
    return split.biases.setdefault((is_causal, dtype), bias.to(dtype))


def _ring_attention(split: Split, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    assert split.ring_attention is not None
    if query.dtype == torch.float32 and options.pop("enable_gqa", False):  # no fused kernel takes that pair
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    # The ring wraps only fused kernels. The unfused fallback would run too, on tokens in the wrong order.
    could_fall_back = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(False)
    try:
        return split.ring_attention(query, key, value, **options)
    except RuntimeError as error:
        if not any(words in str(error) for words in ("No available kernel", "No viable backend", "Load balancing")):
            raise
        raise NotImplementedError(
            f"torch's context parallel attention needs a causal model, and a fused kernel for its heads: {error}"
        ) from error
    finally:
        torch.backends.cuda.enable_math_sdp(could_fall_back)


def attention_replaced(function: Callable[..., Tensor] = attention) -> AbstractContextManager[None]:
    """Replace `F.scaled_dot_product_attention` inside a `with` block."""
    return CONTEXT_PARALLEL_ATTENTION.during(F, function)
