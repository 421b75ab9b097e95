"""The arithmetic of the experts that one rank holds.

Weights are converted to the compute type one expert at a time and the copies are never kept, so the type in which
experts are stored does not decide the type in which they are computed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from accelerate_kt.experts.compute import compute_type

Activation = Callable[[Tensor], Tensor]


class Projection(NamedTuple):
    """One linear map of every local expert: `x @ (weight + lora_b @ lora_a).T + bias`."""

    weight: Tensor  # [experts, out, in]
    bias: Tensor | None = None  # [experts, out]
    lora_a: Tensor | None = None  # [experts, rank, in]
    lora_b: Tensor | None = None  # [experts, out, rank], with the scaling folded in


def run_experts(
    tokens: Tensor, choices: Tensor, weights: Tensor, up: Projection, activation: Activation, down: Projection
) -> Tensor:
    """For each token, the weighted sum of its chosen experts' outputs. A choice that is not held here adds nothing."""
    return _Experts.apply(activation, tokens, choices, weights, *up, *down)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for an expert that is a module of its own."""
    rows = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias)
    return rows.reshape(*inputs.shape[:-1], len(weight)).to(inputs.dtype, copy=True)  # callers may write into it


class _Multiplier:
    """Applies a projection one expert at a time, and collects its gradients."""

    def __init__(self, tensors: tuple[Any, ...], dtype: torch.dtype, needs_grad: tuple[bool, ...] = ()) -> None:
        self.stored, self.bias, self.lora_a, self.lora_b = tensors
        self.dtype = dtype
        self._converted: Tensor | None = None
        # Zeros, not None, for an expert without tokens: that is what stock code gives, and other ranks wait for it.
        self.grads = [torch.zeros_like(t) if needed else None for t, needed in zip(tensors, needs_grad, strict=False)]

    def _weight(self, expert: int) -> Tensor:
        if self.stored.dtype == self.dtype:
            return self.stored[expert]
        if self._converted is None:
            self._converted = torch.empty_like(self.stored[expert], dtype=self.dtype)
        return self._converted.copy_(self.stored[expert])

    def forward(self, expert: int, inputs: Tensor) -> Tensor:
        outputs = inputs @ self._weight(expert).T
        if self.lora_a is not None:
            outputs.addmm_(inputs @ self.lora_a[expert].to(self.dtype).T, self.lora_b[expert].to(self.dtype).T)
        if self.bias is not None:
            outputs += self.bias[expert]
        return outputs

    def input_grad(self, expert: int, grad: Tensor) -> Tensor:
        result = grad @ self._weight(expert)
        if self.lora_a is not None:
            result.addmm_(grad @ self.lora_b[expert].to(self.dtype), self.lora_a[expert].to(self.dtype))
        return result

    def record_grads(self, expert: int, inputs: Tensor, grad: Tensor) -> None:
        weight, bias, lora_a, lora_b = self.grads
        if weight is not None:
            weight[expert] = grad.T @ inputs
        if bias is not None:
            bias[expert] = grad.sum(0)
        if lora_a is not None:
            lora_a[expert] = (grad @ self.lora_b[expert].to(self.dtype)).T @ inputs
        if lora_b is not None:
            lora_b[expert] = grad.T @ (inputs @ self.lora_a[expert].to(self.dtype).T)


def _sort_by_expert(choices: Tensor, num_experts: int) -> tuple[Tensor, list[tuple[int, slice]]]:
    """Positions in `choices.flatten()` in order of expert, and each busy expert's span of them."""
    flat = choices.flatten()
    held = ((flat >= 0) & (flat < num_experts)).nonzero().flatten()
    experts, order = flat[held].sort(stable=True)
    busy, counts = experts.unique_consecutive(return_counts=True)
    spans = zip(busy.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True)
    return held[order], [(expert, slice(end - count, end)) for expert, count, end in spans]


def _accumulator(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.autocast("cpu", enabled=False)(function)


class _Experts(torch.autograd.Function):
    @staticmethod
    @_without_autocast
    def forward(ctx: Any, activation: Activation, tokens: Tensor, choices: Tensor, weights: Tensor, *held: Any) -> Any:
        dtype = compute_type(tokens.dtype)
        up, down = _Multiplier(held[:4], dtype), _Multiplier(held[4:], dtype)
        positions, spans = _sort_by_expert(choices, len(up.stored))
        rows = positions // choices.shape[1]
        inputs, result = tokens.to(dtype), _accumulator(tokens)
        scales = weights.flatten()[positions, None].to(result.dtype)
        # The one activation that is kept. The rest is cheap to rebuild from it.
        raised = tokens.new_empty(len(positions), up.stored.shape[1])
        for expert, span in spans:
            raised[span] = up.forward(expert, inputs.index_select(0, rows[span]))
            outputs = down.forward(expert, activation(raised[span].to(dtype)))
            result.index_add_(0, rows[span], outputs * scales[span])
        ctx.activation = activation
        ctx.save_for_backward(tokens, choices, weights, raised, *held)
        return result.to(tokens.dtype)

    @staticmethod
    @_without_autocast
    @once_differentiable
    def backward(ctx: Any, grad_result: Tensor) -> Any:
        tokens, choices, weights, raised, *held = ctx.saved_tensors
        dtype = compute_type(tokens.dtype)
        up = _Multiplier(tuple(held[:4]), dtype, ctx.needs_input_grad[4:8])
        down = _Multiplier(tuple(held[4:]), dtype, ctx.needs_input_grad[8:])
        positions, spans = _sort_by_expert(choices, len(up.stored))
        rows = positions // choices.shape[1]
        inputs, grad_result = tokens.to(dtype), grad_result.to(dtype)
        scales = weights.flatten()[positions, None].to(dtype)
        grad_tokens = _accumulator(tokens) if ctx.needs_input_grad[1] else None
        grad_weights = _accumulator(weights)
        for expert, span in spans:
            with torch.enable_grad():
                before = raised[span].to(dtype).detach().requires_grad_()
                hidden = ctx.activation(before.clone())  # the activation may work in place
            grad = grad_result.index_select(0, rows[span])
            grad_hidden = down.input_grad(expert, grad)
            # <grad, output>, taken on the narrow side of the projection so that outputs need not be kept.
            grad_scale = (grad_hidden * hidden).sum(1, dtype=grad_weights.dtype)
            if down.bias is not None:
                grad_scale += grad @ down.bias[expert].to(dtype)
            grad_weights.view(-1)[positions[span]] = grad_scale
            down.record_grads(expert, hidden, grad.mul_(scales[span]))
            (grad_raised,) = torch.autograd.grad(hidden, before, grad_hidden.mul_(scales[span]))
            up.record_grads(expert, inputs.index_select(0, rows[span]), grad_raised)
            if grad_tokens is not None:
                grad_tokens.index_add_(0, rows[span], up.input_grad(expert, grad_raised).to(grad_tokens.dtype))
        return None, grad_tokens, None, grad_weights, *up.grads, *down.grads


class _Linear(torch.autograd.Function):
    @staticmethod
    @_without_autocast
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = compute_type(inputs.dtype)
        ctx.save_for_backward(inputs, weight)
        return torch.nn.functional.linear(inputs.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))

    @staticmethod
    @_without_autocast
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            grad @ weight.to(grad.dtype) if for_inputs else None,
            grad.T @ inputs.to(grad.dtype) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
