"""The forward pass for a few tokens without gradients, as in a step of generation.

It reads only the chosen experts and their adapters, once and where they lie, and skips all that serves a backward pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_kt.kernels.bindings import Gather, Rows, ScatterAdd
from accelerate_kt.kernels.grouped_gemm import add_low_rank
from accelerate_kt.kernels.precision import compute_dtype
from accelerate_kt.moe.ops.mlp import Activation, Group, Projection
from accelerate_kt.moe.ops.transfer import CPU, transfer
from accelerate_kt.moe.parallel.dispatcher import TokenDispatcher
from accelerate_kt.utils.timing import Span

MOST_ROWS = 64  # pairs of a token and an expert, or one for each expert if that is more


class Adapter(NamedTuple):
    """One adapter's factors, with any strides. It adds `x @ a[e].T @ b[e] * scale`."""

    a: Tensor  # [experts, rank, in]
    b: Tensor  # [experts, rank, out]
    scale: float


def is_few(rows: int, num_experts: int, precision: torch.dtype) -> bool:
    """Whether a pass of this many pairs of a token and an expert can take this path."""
    # Reentrant checkpointing runs without gradients too, but its replay must find the same activations.
    is_plain = not torch.is_grad_enabled() and (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_plain and rows <= max(MOST_ROWS, num_experts) and precision != torch.float64


def run_few(
    tokens: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    projections: Sequence[tuple[Projection, Sequence[Adapter]]],
    activation: Activation,
    dispatcher: TokenDispatcher | None = None,
) -> Tensor:
    """Compute what `run_experts` does, on the host, for two projections whose adapters are given beside them."""
    if dispatcher is not None:
        tokens, topk_ids, topk_weights = (
            dispatcher.dispatch(tokens),
            dispatcher.local_ids,
            dispatcher.dispatch(topk_weights),
        )
    inputs, scales = transfer(CPU, tokens, topk_weights)
    (result,) = transfer(tokens.device, _on_host(inputs, topk_ids, scales, projections, activation))
    return result if dispatcher is None else dispatcher.combine(result)


def _on_host(
    tokens: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    projections: Sequence[tuple[Projection, Sequence[Adapter]]],
    activation: Activation,
) -> Tensor:
    with Span("host_experts", "host_experts"):
        (up, up_adapters), (down, down_adapters) = projections
        experts, top_k = range(len(up.weight)), topk_ids.shape[1]
        pairs = sorted((e, place) for place, e in enumerate(topk_ids.view(-1).tolist()) if e in experts)
        if not pairs:
            return torch.zeros_like(tokens)
        ids, places = [expert for expert, _ in pairs], [place for _, place in pairs]
        used = list(dict.fromkeys(ids))
        positions, token_ids, rows = torch.tensor([places, [p // top_k for p in places], range(len(ids))], device="cpu")
        group, dtype = Group(used, [ids.count(e) for e in used], positions, token_ids), compute_dtype(tokens.dtype)

        def project(inputs: Rows, projection: Projection, adapters: Sequence[Adapter], into: ScatterAdd) -> Tensor:
            projection.forward(inputs, group, into)
            for adapter in adapters:
                add_low_rank(inputs, *adapter, ids, into)
            return into.sums

        sums = torch.zeros(len(ids), up.weight.shape[1], dtype=torch.float32, device="cpu")
        gate_up = project(Gather(tokens.to(dtype).contiguous(), token_ids), up, up_adapters, ScatterAdd(sums, rows))
        inner = activation(gate_up.to(tokens.dtype).to(dtype)).to(dtype).contiguous()
        scales = topk_weights.take(positions).float()[:, None]
        into = ScatterAdd(sums.new_zeros(tokens.shape), token_ids, scales)
        return project(inner, down, down_adapters, into).to(tokens.dtype)
