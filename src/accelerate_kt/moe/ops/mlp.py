"""The forward and backward pass of a group of expert MLPs, on whichever device holds its tensors.

An expert computes `down(activation(gate_up(token)))`. In the shapes below, `rows` counts a group's pairs of a token and
one of its experts, `hidden` is the model's width, and `inner` is an expert's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from accelerate_kt.kernels import bindings
from accelerate_kt.kernels.bindings import Rounds, Rows, ScatterAdd, copied, source_of
from accelerate_kt.kernels.grouped_gemm import gather, grouped_gemm, grouped_wgrad, scatter_add
from accelerate_kt.quantization.base import Weights
from accelerate_kt.utils.host_memory import temporary_beside

Activation = Callable[[Tensor], Tensor]  # from [rows, inner or 2 * inner] to [rows, inner], and not in place


class Group(NamedTuple):
    """Some experts, and the rows that they compute, sorted by expert."""

    experts: Sequence[int]
    counts: list[int]  # of rows, for each of `experts`
    positions: Tensor  # [rows]: each row's place in `topk_ids.flatten()`
    token_ids: Tensor  # [rows]: each row's token
    # On a GPU, every expert is padded to as many rows. Those have the position after the last, whose weight is zero.
    rounds: Rounds | None = None


class GradientSink(Protocol):
    """Takes the gradient of one stacked parameter, a group of experts at a time. No expert comes twice in a pass."""

    def write_product(self, left: Rows, right: Rows, group: Group) -> None:
        """Take `left.T @ right` over each expert's rows as its gradient. They are [rows, out] and [rows, in]."""

    def write(self, experts: Sequence[int], values: Tensor) -> None:
        """Take gradients that were computed elsewhere. `values` is [len(experts), ...], and is overwritten later."""

    @property
    def template(self) -> Tensor:
        """A tensor of shape [any, ...] with the dtype and the memory layout that `write` takes best."""


Sinks = Sequence[GradientSink | None]  # for the fields of one or two `Projection`s. None where no gradient is wanted.


class StackSink:
    """A sink that fills one tensor of the parameter's whole shape, [experts, ...], as autograd expects it."""

    def __init__(self, empty: Tensor) -> None:
        self.template, self._unwritten = empty, set(range(len(empty)))

    def write_product(self, left: Rows, right: Rows, group: Group) -> None:
        stack = self.template if self.template.ndim == 3 else self.template[:, None]  # a bias is a matrix of one row
        grouped_wgrad(left, right, group.experts, group.counts, stack)
        self._unwritten.difference_update(group.experts)

    def write(self, experts: Sequence[int], values: Tensor) -> None:
        for expert, gradient in zip(experts, values, strict=True):
            self.template[expert] = gradient
        self._unwritten.difference_update(experts)

    def result(self) -> Tensor:
        """Return the gradient. An expert without tokens gets zeros, as in stock code: other ranks wait for them."""
        if self._unwritten:
            self.template[sorted(self._unwritten)] = 0
        return self.template


class Dropout(NamedTuple):
    """Dropout on the inputs of one projection's adapters, for one group. No mask is kept: the seed gives it again."""

    p: float = 0
    seed: int = 0

    def mask(self, group: Group, inputs: Rows) -> Tensor | None:
        """Return the factors for a group's `inputs`, as [rows, in], or None without dropout."""
        if not self.p:
            return None
        like = source_of(inputs)
        generator = torch.Generator(like.device).manual_seed(self.seed)
        kept = like.new_empty(sum(group.counts), like.shape[1]).bernoulli_(1 - self.p, generator=generator)
        return kept.div_(1 - self.p) if self.p < 1 else kept


Dropouts = tuple[Dropout, Dropout]  # of the first projection, and of the second


class Projection(NamedTuple):
    """One linear map of each expert: `x @ (weight + lora_b @ lora_a).T + bias`."""

    weight: Weights  # [experts, out, in]
    bias: Tensor | None = None  # [experts, out]
    lora_a: Tensor | None = None  # [experts, rank, in]
    lora_b: Tensor | None = None  # [experts, out, rank], with the scaling folded in

    def forward(self, inputs: Rows, group: Group, into: ScatterAdd | None = None, mask: Tensor | None = None) -> Tensor:
        """Map `inputs` [rows, in] to [rows, out]. With `into`, add that to its sums and return those.

        The adapters see `inputs` times the `mask`.
        """
        terms = [(inputs, self.weight)]
        if self.lora_a is not None and self.lora_b is not None:
            terms.append((_to_lora_rank(_masked(inputs, mask), self.lora_a, group), self.lora_b))
        outputs = grouped_gemm(terms, group.experts, group.counts, into)
        if self.bias is None:
            return outputs
        bias = _for_each_row(self.bias, group)
        return outputs.add_(bias) if into is None else scatter_add(into, bias.to(outputs.dtype))

    def backward(
        self,
        inputs: Rows,
        grad: Rows,
        group: Group,
        sinks: Sinks,
        scales: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> list[tuple[Rows, Weights]]:
        """Send the four fields' gradients to `sinks`, for an output gradient of `grad` [rows, out] times `scales`.

        Returns the terms from which `input_gradient` gives the gradient of `inputs` [rows, in], without the scales.
        """
        weight, bias, lora_a, lora_b = sinks
        terms, like = [(grad, self.weight.mT)], source_of(grad)
        if scales is not None and any(sinks):
            inputs = copied(inputs) * scales.to(like.dtype)
        if weight:
            weight.write_product(grad, inputs, group)
        if bias:
            factors = like.new_ones(sum(group.counts), 1) if scales is None else scales.to(like.dtype)
            bias.write_product(factors, grad, group)
        if self.lora_a is not None and self.lora_b is not None:
            terms.append((grad_low_rank := _to_lora_rank(grad, self.lora_b.mT, group), self.lora_a.mT))
            inputs = _masked(inputs, mask) if lora_a or lora_b else inputs
            if lora_a:
                lora_a.write_product(grad_low_rank, inputs, group)
            if lora_b:
                lora_b.write_product(grad, _to_lora_rank(inputs, self.lora_a, group), group)
        return terms


def _masked(inputs: Rows, mask: Tensor | None) -> Rows:
    return inputs if mask is None else copied(inputs) * mask


def input_gradient(
    terms: list[tuple[Rows, Weights]], group: Group, mask: Tensor | None = None, into: ScatterAdd | None = None
) -> Tensor:
    """Add up the terms of `Projection.backward`. The adapters' is the last, and passes through their `mask`."""
    if mask is None:
        return grouped_gemm(terms, group.experts, group.counts, into)
    through_adapters = grouped_gemm(terms[-1:], group.experts, group.counts).mul_(mask)
    result = grouped_gemm(terms[:-1], group.experts, group.counts, into)
    return result.add_(through_adapters) if into is None else scatter_add(into, through_adapters)


class ForwardPass:
    """Adds up the experts' weighted outputs in `result` [tokens, hidden], one group after another.

    `tokens` is [tokens, hidden], `topk_weights` is [tokens, top_k], and `dtype` is the one to multiply in.
    """

    def __init__(self, activation: Activation, dtype: torch.dtype, tokens: Tensor, topk_weights: Tensor) -> None:
        self._inputs, self._precision, self._activation = tokens.to(dtype).contiguous(), tokens.dtype, activation
        self.result = _accumulator(tokens)
        self._topk_weights = _with_padding(topk_weights, self.result.dtype)

    def add(self, group: Group, projections: Sequence[Projection], dropouts: Dropouts) -> Tensor:
        """Run one group. Returns its `gate_up`, from which the backward pass can cheaply recompute the rest."""
        up, down = projections
        dtype, scales = self._inputs.dtype, self._topk_weights.index_select(0, group.positions)[:, None]
        inputs = gather(self._inputs, group.token_ids)
        gate_up = up.forward(inputs, group, mask=dropouts[0].mask(group, inputs)).to(self._precision)
        inner = self._activation(gate_up.to(dtype)).to(dtype)
        into = ScatterAdd(self.result, group.token_ids, scales, group.rounds)
        down.forward(inner, group, into, dropouts[1].mask(group, inner))
        return gate_up


class BackwardPass:
    """Adds up `grad_tokens` [tokens, hidden] and `grad_topk_weights` [tokens * top_k], one group after another.

    `grad` [tokens, hidden] is the gradient of the forward pass's result.
    """

    def __init__(
        self,
        activation: Activation,
        dtype: torch.dtype,
        tokens_need_grad: bool,
        tokens: Tensor,
        topk_weights: Tensor,
        grad: Tensor,
    ) -> None:
        self._inputs, self._precision, self._activation = tokens.to(dtype).contiguous(), tokens.dtype, activation
        self._grad = grad.to(dtype).contiguous()
        self.grad_tokens = _accumulator(tokens) if tokens_need_grad else None
        self._topk_weights = _with_padding(topk_weights, torch.promote_types(topk_weights.dtype, torch.float32))
        self._grad_topk_weights = torch.zeros_like(self._topk_weights)
        self.grad_topk_weights = self._grad_topk_weights[:-1]

    def add(
        self, group: Group, projections: Sequence[Projection], dropouts: Dropouts, sinks: Sinks, gate_up: Tensor | None
    ) -> None:
        """Run one group. `sinks` are those of `up`, then of `down`. `gate_up` is recomputed if it was not kept."""
        (up, down), dtype = projections, self._inputs.dtype
        inputs, grad = gather(self._inputs, group.token_ids), gather(self._grad, group.token_ids)
        scales = self._topk_weights.index_select(0, group.positions)[:, None]
        up_mask = dropouts[0].mask(group, inputs)
        gate_up = up.forward(inputs, group, mask=up_mask).to(self._precision) if gate_up is None else gate_up
        inner, backward = activated(self._activation, gate_up.to(dtype), scales)
        down_mask = dropouts[1].mask(group, inner)
        terms = down.backward(inner, grad, group, sinks[4:], scales, down_mask)
        grad_gate_up, grad_scales = backward(input_gradient(terms, group, down_mask))
        if down.bias is not None:
            grad_scales += (copied(grad) * _for_each_row(down.bias, group)).sum(1)
        self._grad_topk_weights.index_add_(0, group.positions, grad_scales)
        terms = up.backward(inputs, grad_gate_up, group, sinks[:4], mask=up_mask)
        if self.grad_tokens is not None:
            input_gradient(terms, group, up_mask, ScatterAdd(self.grad_tokens, group.token_ids, None, group.rounds))


def swiglu(gate_up: Tensor) -> Tensor:
    """Compute `silu(gate) * up` [rows, inner] from `gate_up` [rows, 2 * inner], in the fused kernel where it can."""
    if not gate_up.requires_grad and bindings.supports_swiglu(gate_up):
        return bindings.swiglu(gate_up)
    gate, up = gate_up.chunk(2, -1)
    return torch.nn.functional.silu(gate.contiguous()) * up


def activated(
    activation: Activation, gate_up: Tensor, scales: Tensor
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """Return `inner = activation(gate_up)` [rows, inner], and the backward function of `inner * scales`.

    That function gives the gradients of `gate_up` and of `scales` [rows, 1]. Taking the routing weights' gradient here,
    before the down projection, means that the experts' outputs need not be kept.
    """
    if activation is swiglu and bindings.supports_swiglu(gate_up):
        return bindings.swiglu(gate_up), functools.partial(bindings.swiglu_backward, gate_up, scales)
    with torch.enable_grad():
        inner = activation(leaf := gate_up.detach().requires_grad_()).to(gate_up.dtype)

    def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
        grad_scales = (grad * inner).sum(1).to(scales.dtype)
        return torch.autograd.grad(inner, leaf, grad.mul_(scales.to(grad.dtype)))[0], grad_scales

    return inner.detach(), backward


def _to_lora_rank(inputs: Rows, factor: Tensor, group: Group) -> Tensor:
    return grouped_gemm([(inputs, factor)], group.experts, group.counts)


def _for_each_row(values: Tensor, group: Group) -> Tensor:
    return torch.cat([values[e].expand(count, -1) for e, count in zip(group.experts, group.counts, strict=True)])


def _with_padding(topk_weights: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.nn.functional.pad(topk_weights.flatten().to(dtype), (0, 1))


def _accumulator(like: Tensor) -> Tensor:
    return temporary_beside(like, torch.promote_types(like.dtype, torch.float32)).zero_()
