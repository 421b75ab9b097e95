"""The activation of most experts, `silu(gate) * value`, without torch's intermediate tensors.

The forward and backward pass of a group of experts, on whichever device holds its tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_kt.kernels import bindings
from accelerate_kt.kernels.bindings import Rows, ScatterAdd, copied, source_of
from accelerate_kt.kernels.grouped_gemm import gather, grouped_gemm, grouped_wgrad, scatter_add
from accelerate_kt.quantization.base import Weights
from accelerate_kt.utils.host_memory import empty_beside


def swiglu(raised: Tensor) -> Tensor:
    """A row holds its gates, then its values."""
    if not raised.requires_grad and bindings.takes_for_swiglu(raised):
        return bindings.swiglu(raised)
    gate, value = raised.chunk(2, -1)
    return torch.nn.functional.silu(gate.contiguous()) * value


Activation = Callable[[Tensor], Tensor]  # must leave its argument as it is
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

    def forward(self, inputs: Rows, group: Group, total: ScatterAdd | None = None) -> Tensor:
        terms = [(inputs, self.weight)]
        if self.lora_a is not None and self.lora_b is not None:
            terms.append((_thin(inputs, self.lora_a, group), self.lora_b))
        outputs = grouped_gemm(terms, group.experts, group.counts, total)
        if self.bias is None:
            return outputs
        bias = _for_each_row(self.bias, group)
        return outputs.add_(bias) if total is None else scatter_add(total, bias.to(outputs.dtype), group.counts)

    def backward(
        self, inputs: Rows, grad: Rows, group: Group, grads: Grads, scales: Tensor | None = None
    ) -> list[tuple[Rows, Weights]]:
        """Fills the group's part of `grads`, as if `grad` were times `scales`.

        Returns the products whose sum is the inputs' gradient, without those scales.
        """
        weight, bias, lora_a, lora_b = grads
        terms, sizes, like = [(grad, self.weight.mT)], (group.experts, group.counts), source_of(grad)
        if scales is not None and any(each is not None for each in grads):
            inputs = copied(inputs) * scales.to(like.dtype)
        if weight is not None:
            grouped_wgrad(grad, inputs, *sizes, weight)
        if bias is not None:
            grouped_wgrad(
                like.new_ones(sum(group.counts), 1) if scales is None else scales.to(like.dtype),
                grad,
                *sizes,
                bias[:, None],
            )
        if self.lora_a is not None and self.lora_b is not None:
            terms.append((thin := _thin(grad, self.lora_b.mT, group), self.lora_a.mT))
            if lora_a is not None:
                grouped_wgrad(thin, inputs, *sizes, lora_a)
            if lora_b is not None:
                grouped_wgrad(grad, _thin(inputs, self.lora_a, group), *sizes, lora_b)
        return terms


def _thin(inputs: Rows, factor: Tensor, group: Group) -> Tensor:
    return grouped_gemm([(inputs, factor)], group.experts, group.counts)


def _for_each_row(values: Tensor, group: Group) -> Tensor:
    return torch.cat([values[e].expand(count, -1) for e, count in zip(group.experts, group.counts, strict=True)])


def _accumulator(like: Tensor) -> Tensor:
    return empty_beside(like, torch.promote_types(like.dtype, torch.float32)).zero_()


def activated(
    activation: Activation, raised: Tensor, scales: Tensor
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """The hidden values, and a function from the gradient of `hidden * scales` to those of `raised` and `scales`.

    So the routing weights' gradient is taken on the narrow side of the projection, and outputs need not be kept.
    """
    if activation is swiglu and bindings.takes_for_swiglu(raised):
        return bindings.swiglu(raised), functools.partial(bindings.swiglu_backward, raised, scales)
    with torch.enable_grad():
        hidden = activation(before := raised.detach().requires_grad_()).to(raised.dtype)

    def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
        grad_scales = (grad * hidden).sum(1).to(scales.dtype)
        return torch.autograd.grad(hidden, before, grad.mul_(scales.to(grad.dtype)))[0], grad_scales

    return hidden.detach(), backward


class Forward:
    """Sums the weighted outputs of one group after another."""

    def __init__(self, tokens: Tensor, weights: Tensor, activation: Activation, dtype: torch.dtype) -> None:
        self._inputs, self._precision, self._activation = tokens.to(dtype).contiguous(), tokens.dtype, activation
        self.result = _accumulator(tokens)
        self._weights = weights.flatten().to(self.result.dtype)

    def add(self, group: Group, up: Projection, down: Projection) -> Tensor:
        """Returns the first projection's output. The backward pass can cheaply rebuild the rest from it."""
        dtype, scales = self._inputs.dtype, self._weights.index_select(0, group.positions)[:, None]
        raised = up.forward(gather(self._inputs, group.rows), group).to(self._precision)
        hidden = self._activation(raised.to(dtype))
        down.forward(hidden.to(dtype), group, ScatterAdd(self.result, group.rows, scales))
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
        self._inputs, self._precision, self._activation = tokens.to(dtype).contiguous(), tokens.dtype, activation
        self._grad = grad.to(dtype).contiguous()
        self.grad_tokens = _accumulator(tokens) if for_tokens else None
        self.grad_weights = _accumulator(weights.flatten())
        self._weights = weights.flatten().to(self.grad_weights.dtype)

    def add(self, group: Group, up: Projection, down: Projection, grads: Grads, raised: Tensor | None = None) -> None:
        inputs, grad, dtype = gather(self._inputs, group.rows), gather(self._grad, group.rows), self._inputs.dtype
        scales, sizes = self._weights.index_select(0, group.positions)[:, None], (group.experts, group.counts)
        raised = up.forward(inputs, group).to(self._precision) if raised is None else raised
        hidden, backward = activated(self._activation, raised.to(dtype), scales)
        grad_raised, grad_scales = backward(grouped_gemm(down.backward(hidden, grad, group, grads[4:], scales), *sizes))
        if down.bias is not None:
            grad_scales += (copied(grad) * _for_each_row(down.bias, group)).sum(1)
        self.grad_weights.index_add_(0, group.positions, grad_scales)
        terms = up.backward(inputs, grad_raised, group, grads[:4])
        if self.grad_tokens is not None:
            grouped_gemm(terms, *sizes, ScatterAdd(self.grad_tokens, group.rows))
