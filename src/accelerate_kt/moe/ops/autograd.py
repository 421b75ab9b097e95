"""The autograd functions that run one rank's experts: a whole grouped layer, or one linear layer of an expert.

Three things are independent: how weights are stored, the dtype in which they are multiplied, and the device that does
it. A weight is upcast or dequantized for one use, and that copy is never kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from accelerate_kt.kernels.grouped_gemm import grouped_gemm
from accelerate_kt.kernels.precision import require_first_order, without_autocast
from accelerate_kt.moe.ops.mlp import (
    Activation,
    BackwardPass,
    Dropout,
    Dropouts,
    ForwardPass,
    Group,
    Projection,
    StackSink,
)
from accelerate_kt.moe.ops.recompute import (
    ActivationCache,
    Context,
    Lookup,
    save_routed,
    save_weights,
    saved_routed,
    saved_weights,
)
from accelerate_kt.moe.ops.schedule import HOST, DeviceExecutor, Executor, ResidentExecutor, Step, schedule
from accelerate_kt.moe.ops.transfer import transfer
from accelerate_kt.moe.parallel.dispatcher import TokenDispatcher
from accelerate_kt.quantization.base import Weights
from accelerate_kt.utils.host_memory import empty_on_host, recycled_on_host

_SEED_STRIDE = 2**16  # more than a pass has masks. The CPU's generator reads only 32 bits of a seed.


class Options(NamedTuple):
    """The optional parts of one pass."""

    streamer: DeviceExecutor | None = None
    cache: ActivationCache | None = None
    dispatcher: TokenDispatcher | None = None  # under expert parallelism
    dropout: tuple[float, float] = (0, 0)  # the probability for each projection's adapters
    trained: frozenset[int] | None = None  # the only experts whose parameters need gradients
    resident: ResidentExecutor | None = None


def run_experts(
    tokens: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: Projection,
    activation: Activation,
    down: Projection,
    options: Options = Options(),  # noqa: B008
) -> Tensor:
    """Return each token's weighted sum of its experts' outputs, as [tokens, hidden].

    `tokens` is [tokens, hidden]. `topk_ids` and `topk_weights` are [tokens, top_k], and an index that no rank holds
    adds nothing. `tokens` and `topk_weights` are on the streamer's device, if there is one. All else is on the host.
    """
    require_untraced()
    link = None if options.dispatcher is None else options.dispatcher.exchange.link
    lookup = _cache_lookup(options, [up, down])
    return _Experts.apply(activation, options, lookup, link, tokens, topk_ids, topk_weights, *up, *down)


def linear(inputs: Tensor, projection: Projection, options: Options) -> Tensor:
    """Map `inputs` [..., in] to [..., out] by a projection of one expert. An executor in `options` always runs it."""
    require_untraced()
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    outputs = _Linear.apply(
        options.resident or options.streamer or HOST, _cache_lookup(options, [projection]), rows, *projection
    )
    return outputs.reshape(*inputs.shape[:-1], outputs.shape[1]).to(inputs.dtype)


def require_untraced() -> None:
    """Raise if torch is tracing the model."""
    if torch.jit.is_tracing() or get_proxy_mode() is not None:
        raise RuntimeError(
            "Host experts cannot be traced, as `torch.jit.trace` and `torch.export` do: a trace would miss their "
            "kernel and fix their routing. Use `torch.compile`, or save the model and trace it with KT off."
        )


class _Experts(torch.autograd.Function):
    """Dispatch, experts and combine in one node, so that no edge of the graph has a shape that depends on routing."""

    @staticmethod
    def forward(ctx: Context, activation: Activation, options: Options, lookup: Lookup, *tensors: Any) -> Tensor:
        (_, tokens, own_ids, topk_weights, *stacks), dispatcher = tensors, options.dispatcher
        topk_ids = own_ids if dispatcher is None else dispatcher.local_ids
        if dispatcher is not None:
            tokens, topk_weights = dispatcher.dispatch(tokens), dispatcher.dispatch(topk_weights)
        steps = schedule(topk_ids, stacks[0], stacks[4], options.streamer, options.resident, options.trained)
        ctx.activation, seed = activation, _draw_seed(options)
        dropouts = [_dropouts(options.dropout, int(seed), index) for index in range(len(steps))]

        def compute() -> list[Tensor]:
            passes = {
                executor.device: ForwardPass(activation, executor.compute_dtype(tokens.dtype), *placed)
                for executor, placed in _placed_for(steps, tokens, topk_weights).items()
            }
            kept = []
            for (group, executor, _), dropout in zip(steps, dropouts, strict=True):
                with executor.stage(group, stacks, tokens.dtype) as staged:
                    kept.append(passes[executor.device].add(staged.group, staged.projections, dropout))
                if not executor.keeps_activations:
                    kept.pop()
            _flush(steps)
            return [_sum([each.result for each in passes.values()], tokens), *kept]

        with without_autocast(tokens):
            result, *kept = lookup(ctx, [tokens, topk_ids, topk_weights, seed], compute)
        save_routed(ctx, stacks, own_ids, [tokens, topk_weights, *kept], (steps, dropouts, dispatcher))
        # Detached, because callers may write to it, which autograd forbids for a view.
        result = transfer(tokens.device, result)[0].detach()
        return result if dispatcher is None else dispatcher.combine(result)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        stacks, (tokens, topk_weights, *kept), (steps, dropouts, dispatcher) = saved_routed(ctx)
        ctx.cached_pass = None
        for_tokens = ctx.needs_input_grad[4] or dispatcher is not None  # another rank's tokens may need it
        sinks = _sinks_for(stacks, ctx.needs_input_grad[7:])
        # FSDP2 averages gradients over ranks, while an expert sums over every rank's tokens.
        ranks = 1 if dispatcher is None else dispatcher.exchange.ranks.size
        if dispatcher is not None:
            grad = dispatcher.dispatch(grad).mul_(1 / ranks)

        with without_autocast(tokens):
            passes = {
                executor.device: BackwardPass(ctx.activation, executor.compute_dtype(tokens.dtype), for_tokens, *placed)
                for executor, placed in _placed_for(steps, tokens, topk_weights, grad).items()
            }
            for (group, executor, trains), dropout in zip(steps, dropouts, strict=True):
                gate_up = kept.pop(0) if executor.keeps_activations else None
                with executor.stage(group, stacks, tokens.dtype, sinks if trains else [None] * len(sinks)) as staged:
                    passes[executor.device].add(staged.group, staged.projections, dropout, staged.sinks, gate_up)
        _flush(steps)

        grad_tokens = _sum([each.grad_tokens for each in passes.values()], tokens) if for_tokens else None
        grad_weights = _sum([each.grad_topk_weights for each in passes.values()], topk_weights)
        if dispatcher is not None:
            grad_tokens, grad_weights = (dispatcher.combine(each).mul_(ranks) for each in (grad_tokens, grad_weights))
        grad_link = None if dispatcher is None else torch.empty(0, device="cpu")
        return None, None, None, grad_link, grad_tokens, None, grad_weights, *_results(sinks)


class _Linear(torch.autograd.Function):
    """One linear layer of one expert, from [rows, in] to [rows, out]."""

    @staticmethod
    def forward(ctx: Context, executor: Executor, lookup: Lookup, inputs: Tensor, *stacks: Weights | None) -> Tensor:
        ctx.executor = executor

        def compute() -> list[Tensor]:
            with executor.stage(_one_group(inputs), stacks, inputs.dtype) as staged:
                outputs = staged.projections[0].forward(inputs.to(executor.compute_dtype(inputs.dtype)), staged.group)
            executor.flush()
            return [outputs]

        with without_autocast(inputs):
            (outputs,) = lookup(ctx, [inputs], compute)
        # As with `nn.Linear`, the caller may overwrite the inputs of a frozen one.
        save_weights(ctx, inputs if any(ctx.needs_input_grad[3:]) else inputs.new_empty(0), *stacks)
        return outputs.to(inputs.device).detach()  # as in `_Experts`

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        (inputs, *stacks), ctx.cached_pass = saved_weights(ctx), None
        sinks, dtype = _sinks_for(stacks, ctx.needs_input_grad[3:]), ctx.executor.compute_dtype(inputs.dtype)
        with without_autocast(inputs), ctx.executor.stage(_one_group(grad), stacks, inputs.dtype, sinks) as staged:
            (projection,), group = staged.projections, staged.group
            terms = projection.backward(inputs.to(dtype), grad.to(dtype).contiguous(), group, staged.sinks)
            grad_inputs = grouped_gemm(terms, group.experts, group.counts) if ctx.needs_input_grad[2] else None
        ctx.executor.flush()
        return None, None, grad_inputs, *_results(sinks)


def _draw_seed(options: Options) -> Tensor:
    """Draw a pass's seed from the host's generator, which gradient checkpointing replays and checkpoints store."""
    if not any(options.dropout):
        return torch.zeros((), dtype=torch.long, device="cpu")
    rank = 0 if options.dispatcher is None else options.dispatcher.exchange.ranks.rank  # ranks are often seeded alike
    return torch.randint(2**62, (), device="cpu") + rank * _SEED_STRIDE


def _dropouts(probabilities: tuple[float, float], seed: int, step: int) -> Dropouts:
    return Dropout(probabilities[0], seed + 2 * step), Dropout(probabilities[1], seed + 2 * step + 1)


def _cache_lookup(options: Options, projections: list[Projection]) -> Lookup:
    if options.cache is None:
        return lambda ctx, inputs, compute: compute()
    factors = [tensor for projection in projections for tensor in projection[1:] if tensor is not None]
    return options.cache.lookup_for(factors, [projection.weight for projection in projections])


def _placed_for(steps: list[Step], *tensors: Tensor) -> dict[Executor, Sequence[Tensor]]:
    """Copy `tensors` to each device that has a step, by one of its executors. The host is first: its copy blocks."""
    by_device = {step.executor.device: step.executor for step in steps}
    executors = sorted(by_device.values(), key=lambda executor: executor is not HOST)
    return {executor: transfer(executor.device, *tensors) for executor in executors}


def _flush(steps: list[Step]) -> None:
    for executor in {step.executor for step in steps}:
        executor.flush()


def _sinks_for(stacks: Sequence[Tensor], needs_grad: Sequence[bool]) -> list[StackSink | None]:
    """Make a sink on the host for each stack that needs a gradient, with that stack's memory layout."""

    def empty_like(stack: Tensor) -> Tensor:
        order = sorted(range(stack.ndim), key=lambda dim: (stack.shape[dim] > 1, -stack.stride()[dim]))
        empty = recycled_on_host([stack.shape[dim] for dim in order], stack.dtype)
        return empty.permute([order.index(dim) for dim in range(stack.ndim)])

    return [StackSink(empty_like(stack)) if needs else None for stack, needs in zip(stacks, needs_grad, strict=True)]


def _results(sinks: Sequence[StackSink | None]) -> list[Tensor | None]:
    return [None if sink is None else sink.result() for sink in sinks]


def _sum(parts: Sequence[Tensor | None], like: Tensor) -> Tensor:
    """Add up the executors' parts, with the shape, dtype and device of `like`."""
    first, *others = transfer(like.device, *(part for part in parts if part is not None)) or [torch.zeros_like(like)]
    total = sum(others, first).view(like.shape)
    # A copy even in fp32, since the sums are in a temporary's memory, and the model may keep this or resize it.
    return empty_on_host(like.shape, like.dtype).copy_(total) if like.is_cpu else total.to(like.dtype)


def _one_group(rows: Tensor) -> Group:
    unused = torch.empty(0, dtype=torch.long, device="cpu")
    return Group([0], [len(rows)], unused, unused)
