"""The experts that one rank holds, as one autograd function.

Three things are independent: how weights are stored, the type in which they are computed, and the device that does it.
Weights are widened for one use, and the copy is never kept.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from accelerate_kt.kernels.grouped_gemm import grouped_gemm
from accelerate_kt.kernels.precision import compute_type, require_first_order, without_autocast
from accelerate_kt.moe.ops.activation_cache import ActivationCache
from accelerate_kt.moe.ops.mlp import Activation, Backward, Forward, Grads, Group, Projection
from accelerate_kt.moe.ops.replay import save_routed, save_values, saved_routed, saved_values
from accelerate_kt.moe.ops.schedule import Step, schedule
from accelerate_kt.moe.ops.streaming import Streamer
from accelerate_kt.moe.parallel.dispatcher import TokenDispatcher
from accelerate_kt.quantization.base import Weights
from accelerate_kt.utils.host_memory import empty_beside, recycled_on_host


class Options(NamedTuple):
    streamer: Streamer | None = None
    retained: ActivationCache | None = None
    dispatcher: TokenDispatcher | None = None  # if the experts are split between ranks


def run_experts(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    up: Projection,
    activation: Activation,
    down: Projection,
    options: Options = Options(),  # noqa: B008
) -> Tensor:
    """For each token, the weighted sum of its chosen experts' outputs. A choice that no rank holds adds nothing.

    Tokens and weights are on the streamer's device, if there is one. All else is on the host.
    """
    require_untraced()
    link = None if options.dispatcher is None else options.dispatcher.exchange.link
    return _Experts.apply(activation, options, _recall(options, [up, down]), link, tokens, choices, weights, *up, *down)


def linear(inputs: Tensor, projection: Projection, options: Options) -> Tensor:
    """For an expert that is a module of its own: one matrix, which is streamed if a streamer is given."""
    require_untraced()
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    outputs = _Linear.apply(options.streamer, _recall(options, [projection]), rows, *projection)
    return outputs.reshape(*inputs.shape[:-1], outputs.shape[1]).to(inputs.dtype)


def require_untraced() -> None:
    if torch.jit.is_tracing() or get_proxy_mode() is not None:
        raise RuntimeError(
            "Host experts cannot be traced, as `torch.jit.trace` and `torch.export` do: a trace would miss their "
            "kernel and fix their routing. Use `torch.compile`, or save the model and trace it with KT off."
        )


def _recall(options: Options, projections: list[Projection]) -> Callable[..., Any]:
    if options.retained is None:
        return lambda ctx, inputs, compute: compute()
    small = [tensor for projection in projections for tensor in projection[1:] if tensor is not None]
    return options.retained.recall_for(small, [projection.weight for projection in projections])


def _room_for_grads(held: Sequence[Any], needed: Sequence[bool], busy: set[int]) -> Grads:
    """Zeros, not None, for an expert without tokens: that is what stock code gives, and other ranks wait for it."""
    grads = [_empty_like(tensor) if is_needed else None for tensor, is_needed in zip(held, needed, strict=True)]
    if idle := sorted(set(range(len(held[0]))) - busy):
        for grad in grads:
            if grad is not None:
                grad[idle] = 0
    return grads


def _empty_like(stack: Tensor) -> Tensor:
    is_transposed = stack.ndim == 3 and stack.stride(2) != 1
    room = recycled_on_host((stack.mT if is_transposed else stack).shape, stack.dtype)
    return room.mT if is_transposed else room


def _projections(held: Sequence[Any]) -> tuple[Projection, Projection]:
    return Projection(*held[:4]), Projection(*held[4:])


def _steps(choices: Tensor, held: Sequence[Any], streamer: Streamer | None) -> list[Step]:
    (experts, _, width), size = held[0].shape, held[0].shape[1:].numel() + held[4].shape[1:].numel()
    return schedule(choices, experts, width, size, math.inf if streamer is None else streamer.threshold)


def _sum(parts: Sequence[Tensor | None], like: Tensor) -> Tensor:
    first, *others = [part.to(like.device) for part in parts if part is not None] or [torch.zeros_like(like)]
    total = sum(others, first).view(like.shape)
    return total if total.dtype == like.dtype else empty_beside(like, like.dtype).copy_(total)


def _sides(steps: list[Step], start: Callable[..., Any], tokens: Tensor, *others: Tensor) -> dict[bool, Any]:
    """A pass for the host and one for the device, as needed. Reading from the device waits for it, so that is first."""
    sides = {}
    if not all(step.is_streamed for step in steps):
        sides[False] = start(compute_type(tokens.dtype), tokens.cpu(), *(tensor.cpu() for tensor in others))
    if any(step.is_streamed for step in steps):
        sides[True] = start(tokens.dtype, tokens, *others)
    return sides


class _Experts(torch.autograd.Function):
    """Dispatch, experts and combine in one node, so that no edge of the graph has a shape that depends on routing."""

    @staticmethod
    def forward(ctx: Any, activation: Activation, options: Options, recall: Callable[..., Any], *tensors: Any) -> Any:
        (_, tokens, own_choices, weights, *held), (streamer, _, dispatcher) = tensors, options
        choices = own_choices
        if dispatcher is not None:
            tokens, choices, weights = (
                dispatcher.dispatch(tokens),
                dispatcher.local_choices,
                dispatcher.dispatch(weights),
            )
        ctx.activation, ctx.streamer, steps = activation, streamer, _steps(choices, held, streamer)

        def compute() -> list[Tensor]:
            sides = _sides(steps, lambda dtype, t, w: Forward(t, w, activation, dtype), tokens, weights)
            kept = []
            for group, is_streamed in steps:
                if is_streamed:  # it keeps nothing: to compute again costs the device little, and it is short of memory
                    assert streamer is not None
                    with streamer.crossing(group, held, tokens.dtype) as there:
                        sides[True].add(there.group, *_projections(there.stacks))
                else:
                    kept.append(sides[False].add(group, *_projections(held)))
            return [_sum([side.result for side in sides.values()], tokens), *kept]

        with without_autocast(tokens):
            result, *kept = recall(ctx, [tokens, choices, weights], compute)
        save_routed(ctx, held, own_choices, [tokens, weights, *kept], (steps, dispatcher))
        result = result.to(tokens.device).detach()  # callers may write to it, which autograd forbids for a view
        return result if dispatcher is None else dispatcher.combine(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        require_first_order()
        held, (tokens, weights, *kept), (steps, dispatcher) = saved_routed(ctx)
        ctx.retained = None
        for_tokens = ctx.needs_input_grad[4] or dispatcher is not None  # another rank's tokens may need it
        grads = _room_for_grads(held, ctx.needs_input_grad[7:], {e for step in steps for e in step.group.experts})
        # FSDP2 averages gradients over ranks, while an expert sums over every rank's tokens.
        ranks = 1 if dispatcher is None else dispatcher.exchange.ranks.size
        if dispatcher is not None:
            grad = dispatcher.dispatch(grad).mul_(1 / ranks)

        def start(dtype: torch.dtype, tokens: Tensor, weights: Tensor, grad: Tensor) -> Backward:
            return Backward(tokens, weights, ctx.activation, dtype, grad, for_tokens)

        with without_autocast(tokens):
            sides = _sides(steps, start, tokens, weights, grad)
            for group, is_streamed in steps:
                if is_streamed:
                    with ctx.streamer.crossing(group, held, tokens.dtype, grads) as there:
                        sides[True].add(there.group, *_projections(there.stacks), there.grads)
                else:
                    sides[False].add(group, *_projections(held), grads, kept.pop(0))
        if True in sides:
            ctx.streamer.collect_grads()
        grad_tokens = _sum([side.grad_tokens for side in sides.values()], tokens) if for_tokens else None
        grad_weights = _sum([side.grad_weights for side in sides.values()], weights)
        if dispatcher is not None:
            grad_tokens, grad_weights = (dispatcher.combine(each).mul_(ranks) for each in (grad_tokens, grad_weights))
        grad_link = None if dispatcher is None else torch.empty(0, device="cpu")
        return None, None, None, grad_link, grad_tokens, None, grad_weights, *grads


def _all_rows(inputs: Tensor) -> Group:
    unused = torch.empty(0, dtype=torch.long, device="cpu")
    return Group([0], [len(inputs)], unused, unused)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, streamer: Any, recall: Callable[..., Any], inputs: Tensor, *held: Weights | None) -> Tensor:
        group, ctx.streamer = _all_rows(inputs), streamer

        def compute() -> list[Tensor]:
            if streamer is None:
                return [Projection(*held).forward(inputs.to(compute_type(inputs.dtype)), group)]  # type: ignore[arg-type]
            with streamer.crossing(group, held, inputs.dtype) as there:
                return [Projection(*there.stacks).forward(inputs, group)]

        with without_autocast(inputs):
            (outputs,) = recall(ctx, [inputs], compute)
        # As with `nn.Linear`, the caller may overwrite the inputs of a frozen one.
        save_values(ctx, inputs if any(ctx.needs_input_grad[3:]) else inputs.new_empty(0), *held)
        return outputs.to(inputs.device).detach()  # as in `_Experts`

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        require_first_order()
        (inputs, *held), for_inputs, ctx.retained = saved_values(ctx), ctx.needs_input_grad[2], None
        group, grads = _all_rows(grad), _room_for_grads(held, ctx.needs_input_grad[3:], {0})

        def compute(stacks: Sequence[Any], grads: Grads, dtype: torch.dtype) -> Tensor | None:
            terms = Projection(*stacks).backward(inputs.to(dtype), grad.to(dtype).contiguous(), group, grads)
            return grouped_gemm(terms, group.experts, group.counts) if for_inputs else None

        with without_autocast(inputs):
            if ctx.streamer is None:
                result = compute(held, grads, compute_type(inputs.dtype))
            else:
                with ctx.streamer.crossing(group, held, inputs.dtype, grads) as there:
                    result = compute(there.stacks, there.grads, inputs.dtype)
                ctx.streamer.collect_grads()
        return None, None, result, *grads
