"""Checking by a trial run that a model's tokens meet only in attention.

No list of layer types could cover code that users write. So before its first split call, a model runs a few tokens
whole, and then their even and their odd halves alone, with attention's results replayed. Nothing may change.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from accelerate_kt.context_parallel.attention import attention_replaced, checked_causality, local_attention
from accelerate_kt.context_parallel.models import Call, arguments_by_name, core_of, is_from_transformers
from accelerate_kt.context_parallel.split import Buffer, Split, activated
from accelerate_kt.utils.overriding import overridden

_MAX_TOKENS = 12


@dataclass(eq=False)
class _Half(Split):
    """The even or the odd tokens of the trial. Its all-reduce adds what the other half's run has recorded."""

    sums: list[Tensor] = field(default_factory=list)
    other_sums: Iterator[Tensor] = field(default_factory=lambda: iter(()))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self.sums.append(tensor)
        return tensor + next(self.other_sums, 0)

    def raise_on_all_ranks(self, error: str | None) -> None:
        """Ignore the trial's batch. The real call follows, and is checked."""


@dataclass
class _Run:
    calls: list[tuple[Tensor, ...]] = field(default_factory=list)  # each attention's query, key, value and result
    outputs: list[Tensor] = field(default_factory=list)


def require_tokenwise(split: Split, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise on every rank unless splitting the sequence leaves the model's results unchanged."""
    name = type(core_of(model)).__name__
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)  # or the real call would reuse casts that have no gradient
        for module in model.modules():
            stack.enter_context(overridden(module, training=False))
            if _spans_tokens(module):
                stack.callback(module.register_forward_pre_hook(_refuse_layer).remove)
        try:
            change = _change_when_split(split, model, args, kwargs)
        except Exception as error:
            if "context parallel" not in str(error):
                error.add_note(f"This was a trial of {name} on a few tokens, to see if it can run context parallel.")
            raise
    split.raise_on_all_ranks(
        change
        and f"{name} cannot run context parallel: {change} when a sequence is split. Tokens may meet only in "
        "`torch.nn.functional.scaled_dot_product_attention`, called by that name. Positions must come from "
        "`position_ids` or another of the `buffers`, and a loss must be a sum or mean over tokens whose labels were "
        "shifted before the split."
    )


def _spans_tokens(module: nn.Module) -> bool:
    """Whether a layer mixes tokens in a way that the trial would miss with zero weights, or in evaluation mode."""
    if isinstance(module, nn.Conv1d):
        return module.kernel_size != (1,)
    return isinstance(module, nn.RNNBase | nn.modules.batchnorm._BatchNorm)


def _refuse_layer(module: nn.Module, args: object) -> None:
    raise NotImplementedError(
        f"The model's {type(module).__name__} mixes tokens, and would see only one context parallel rank's. Set "
        "`cp_size` to 1."
    )


def _change_when_split(split: Split, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Run the trial, and return what splitting changed, in words, or None."""
    length = max(4, min(_MAX_TOKENS, split.local_length) // 2 * 2)
    buffers, (args, kwargs) = _short_call(split, length, model, args, kwargs)
    whole = _Run()

    def run(part: Split, attend: Callable[..., Tensor], record: _Run, *contexts: AbstractContextManager[None]) -> None:
        with ExitStack() as stack:
            for context in (activated(part), attention_replaced(attend), *contexts):
                stack.enter_context(context)
            leaves = tree_leaves(model(*args, **kwargs))
            record.outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]

    def recording(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Tensor:
        whole.calls.append((query, key, value, local_attention(query, key, value, *others, **options)))
        return whole.calls[-1][-1].clone()

    run(Split(buffers, torch.arange(length), length, 1), recording, whole, overridden(Split, active=None))

    runs: dict[int, _Run] = {}
    sums: list[Tensor] = []
    for start in (0, 1, 0):  # the even half runs again once the odd half's sums are known
        half = _Half(buffers, torch.arange(start, length, 2), length, 2, other_sums=iter(sums))
        runs[start], sums = _Run(), half.sums
        run(half, _replaying(half, whole, runs[start]), runs[start])
    return _difference(whole, runs[0], runs[1], length)


def _replaying(half: Split, whole: _Run, record: _Run) -> Callable[..., Tensor]:
    """Return an attention function that records its inputs, and returns the whole run's result for these tokens."""

    def replay(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: object, **__: object
    ) -> Tensor:
        checked_causality(half, query, key, attn_mask, True)
        result = half.local_part(whole.calls[len(record.calls)][-1], -2)
        record.calls.append((query, key, value))
        return result

    return replay


def _short_call(
    split: Split, length: int, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Buffer], Call]:
    """Shorten the caller's own call to buffers of `length` tokens."""
    sources = list(split.buffers)

    def follow(tensor: Tensor) -> Tensor:
        """Treat an argument as a buffer if it has an entry for each token."""
        is_buffer = any(tensor is source.tensor for source in sources)
        if is_buffer or tensor.ndim < 2 or tensor.shape[1] not in (split.local_length, split.length):
            return tensor
        sources.append(Buffer(tensor.detach(), tensor.detach(), 1))
        return sources[-1].tensor

    args, kwargs = tree_map_only(Tensor, follow, (args, kwargs))
    picks, buffers = _varied_indices(sources[0], length), []
    for source in sources:
        token_indices = picks.to(source.whole.device) % source.whole.shape[source.dim]
        buffers.append(Buffer(source.tensor, source.whole.index_select(source.dim, token_indices), source.dim))
    if not is_from_transformers(model):
        return buffers, (args, kwargs)

    given = arguments_by_name(model, args, kwargs) | {"use_cache": False}
    given = {name: value for name, value in given.items() if name not in ("shift_labels", "num_items_in_batch")}
    if "input_ids" in given and getattr(given.get("labels"), "ndim", 0) == 2:
        given["labels"] = given["input_ids"]  # the real ones may all be ignored here
    if isinstance(mask := given.get("attention_mask"), Tensor):  # some families count positions from the mask
        padded = (torch.arange(length, device=mask.device) > 0).repeat(len(mask), 1).long()
        buffers.append(Buffer(padded.clone(), padded, 1))
        given["attention_mask"] = buffers[-1].tensor
    if hasattr(core_of(model).config.get_text_config(), "output_router_logits"):
        given["output_router_logits"] = False
    return buffers, ((), given)


def _varied_indices(buffer: Buffer, count: int) -> Tensor:
    """Pick tokens from all over the first row. Repeats are skipped, since mixing equal tokens changes nothing."""
    row = buffer.whole.movedim(buffer.dim, 0).reshape(buffer.whole.shape[buffer.dim], -1)[:, 0].cpu()
    token_indices = torch.cat([torch.zeros(1, dtype=torch.long), (row[1:] != row[:-1]).nonzero().flatten() + 1])
    return token_indices[torch.arange(count) * max(len(token_indices) // count, 1) % len(token_indices)]


def _difference(whole: _Run, even: _Run, odd: _Run, length: int) -> str | None:
    tolerance = _tolerance(whole)
    for number, calls in enumerate(zip(whole.calls, even.calls, odd.calls, strict=True), 1):
        for expected, *parts in zip(*calls, strict=False):
            if expected.ndim == 4:  # with a mask, Transformers repeats grouped heads
                parts = [part.repeat_interleave(expected.shape[1] // part.shape[1], 1) for part in parts]
            if _relative_error(expected, parts, expected.ndim - 2, length) > tolerance:
                return f"the input of attention number {number} changes"
    for expected, *parts in zip(whole.outputs, even.outputs, odd.outputs, strict=False):
        if expected.ndim == 0:
            candidates = (parts[0] + parts[1], (parts[0] + parts[1]) / 2)
            if all((value - expected).abs() > tolerance * expected.abs() for value in candidates):
                return "its loss changes"
        elif expected.shape == parts[0].shape:
            if (parts[0] - expected).float().norm() > tolerance * expected.float().norm():
                return "its output changes"
        else:
            dims = [dim for dim, size in enumerate(parts[0].shape) if expected.shape[dim] == 2 * size]
            if (
                dims
                and expected.shape[dims[0]] % length == 0
                and _relative_error(expected, parts, dims[0], length) > tolerance
            ):
                return "its output changes"
    return None


def _relative_error(expected: Tensor, halves: list[Tensor], dim: int, length: int) -> float:
    """Return the median token's relative error, in the worst row. Rounding may send a few tokens to another expert."""
    actual = torch.stack(halves, dim + 1).flatten(dim, dim + 1)
    rows = len(expected) if dim else 1
    actual, expected = (
        tensor.float().unflatten(dim, (-1, length)).movedim(dim + 1, 0).reshape(length, rows, -1)
        for tensor in (actual, expected)
    )
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num().median(0).values.max().item()


def _tolerance(whole: _Run) -> float:
    """Return the relative error to allow. Kernels round differently for fewer tokens, and that adds up over layers."""
    tensors = [*(tensor for call in whole.calls for tensor in call), *whole.outputs]
    steps = [torch.finfo(tensor.dtype).eps for tensor in tensors]
    steps += [1e-3 for tensor in tensors if tensor.device.type != "cpu"]  # TF32
    return max([1e-5, *steps]) * 2 * (1 + len(whole.calls)) ** 0.5
