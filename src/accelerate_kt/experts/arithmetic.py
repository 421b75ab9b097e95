"""The forward and backward pass of a group of experts, on whichever device holds its tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_kt.formats.matrices import Weights
from accelerate_kt.gemm.grouped import multiply, outer

Activation = Callable[[Tensor], Tensor]
Grads = Sequence[Tensor | None]  # for the fields of a Projection


class Group(NamedTuple):
    """Some experts' choices, sorted by expert."""

    experts: Sequence[int]
    counts: list[int]
    positions: Tensor  # in `choices.flatten()`
    rows: Tensor  # of the tokens


class Projection(NamedTuple):
    """One linear map of each expert: `x @ (weight + lora_b @ lora_a).T + bias`."""

    weight: Weights  # [experts, out, in]
    bias: Tensor | None = None  # [experts, out]
    lora_a: Tensor | None = None  # [experts, rank, in]
    lora_b: Tensor | None = None  # [experts, out, rank], with the scaling folded in

    def forward(self, inputs: Tensor, group: Group) -> Tensor:
        """In the inputs' type, or a wider one."""
        terms = [(inputs, self.weight)]
        if self.lora_a is not None and self.lora_b is not None:
            terms.append((_thin(inputs, self.lora_a, group), self.lora_b))
        outputs = multiply(terms, group.experts, group.counts)
        return outputs if self.bias is None else outputs.add_(_for_each_row(self.bias, group))

    def backward(
        self, inputs: Tensor, grad: Tensor, group: Group, grads: Grads, for_inputs: bool, scales: Tensor | None = None
    ) -> Tensor | None:
        """Fills the group's part of `grads`, as if `grad` were times `scales`. The inputs' gradient is without them."""
        weight, bias, lora_a, lora_b = grads
        terms, spans = [(grad, self.weight.mT)], (group.experts, group.counts)
        if scales is not None and any(each is not None for each in grads):
            inputs = (inputs * scales).to(grad.dtype)
        if weight is not None:
            outer(grad, inputs, *spans, weight)
        if bias is not None:
            outer(
                (torch.ones_like(grad[:, :1]) if scales is None else scales).to(grad.dtype), grad, *spans, bias[:, None]
            )
        if self.lora_a is not None and self.lora_b is not None:
            terms.append((thin := _thin(grad, self.lora_b.mT, group), self.lora_a.mT))
            if lora_a is not None:
                outer(thin, inputs, *spans, lora_a)
            if lora_b is not None:
                outer(grad, _thin(inputs, self.lora_a, group), *spans, lora_b)
        return multiply(terms, *spans) if for_inputs else None


def _thin(inputs: Tensor, factor: Tensor, group: Group) -> Tensor:
    return multiply([(inputs, factor)], group.experts, group.counts).to(inputs.dtype)


def _for_each_row(values: Tensor, group: Group) -> Tensor:
    return torch.cat([values[e].expand(count, -1) for e, count in zip(group.experts, group.counts, strict=True)])


def _add_rows(total: Tensor, group: Group, values: Tensor) -> None:
    # A GPU adds in any order, so there each expert adds by itself: its rows are all different.
    counts = [len(values)] if total.is_cpu else group.counts
    for rows, piece in zip(group.rows.split(counts), values.to(total.dtype).split(counts), strict=True):
        total.index_add_(0, rows, piece)


def _accumulator(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)


class Forward:
    """Sums the weighted outputs of one group after another."""

    def __init__(self, tokens: Tensor, weights: Tensor, activation: Activation, dtype: torch.dtype) -> None:
        self._inputs, self._precision, self._activation = tokens.to(dtype), tokens.dtype, activation
        self.result = _accumulator(tokens)
        self._weights = weights.flatten().to(self.result.dtype)

    def add(self, group: Group, up: Projection, down: Projection) -> Tensor:
        """Returns the first projection's output. The backward pass can cheaply rebuild the rest from it."""
        dtype = self._inputs.dtype
        raised = up.forward(self._inputs.index_select(0, group.rows), group).to(self._precision)
        hidden = self._activation(raised.to(dtype, copy=True))  # which may work in place
        outputs = down.forward(hidden.to(dtype), group).to(self.result.dtype)
        _add_rows(self.result, group, outputs.mul_(self._weights.index_select(0, group.positions)[:, None]))
        return raised


class Backward:
    """Sums the gradients of the tokens and of the routing weights."""

    def __init__(
        self,
        tokens: Tensor,
        weights: Tensor,
        activation: Activation,
        dtype: torch.dtype,
        grad: Tensor,
        for_tokens: bool,
    ) -> None:
        self._inputs, self._precision, self._activation = tokens.to(dtype), tokens.dtype, activation
        self._grad = grad.to(dtype)
        self.grad_tokens = _accumulator(tokens) if for_tokens else None
        self.grad_weights = _accumulator(weights.flatten())
        self._weights = weights.flatten().to(self.grad_weights.dtype)

    def add(self, group: Group, up: Projection, down: Projection, grads: Grads, raised: Tensor | None = None) -> None:
        inputs, grad = self._inputs.index_select(0, group.rows), self._grad.index_select(0, group.rows)
        scales = self._weights.index_select(0, group.positions)[:, None]
        raised = up.forward(inputs, group).to(self._precision) if raised is None else raised
        with torch.enable_grad():
            before = raised.to(inputs.dtype).detach().requires_grad_()
            hidden = self._activation(before.clone()).to(inputs.dtype)
        grad_hidden = down.backward(hidden.detach(), grad, group, grads[4:], True, scales)
        assert grad_hidden is not None
        # <grad, output>, taken on the narrow side of the projection so that outputs need not be kept.
        grad_scales = (grad_hidden * hidden).sum(1, dtype=scales.dtype)
        if down.bias is not None:
            grad_scales += (grad * _for_each_row(down.bias, group)).sum(1, dtype=scales.dtype)
        self.grad_weights.index_add_(0, group.positions, grad_scales)
        (grad_raised,) = torch.autograd.grad(hidden, before, grad_hidden.mul_(scales).to(hidden.dtype))
        grad_inputs = up.backward(inputs, grad_raised, group, grads[:4], self.grad_tokens is not None)
        if self.grad_tokens is not None and grad_inputs is not None:
            _add_rows(self.grad_tokens, group, grad_inputs)
