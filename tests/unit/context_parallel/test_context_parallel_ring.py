"""The path for accelerators: torch's own context, layout and ring schedule, with CPU kernels in the ring."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from helpers.context_parallel import (
    assert_refused,
    fit,
    fit_split,
    make_accelerator,
    make_batch,
    make_model,
    refusal,
    split,
)
from helpers.training import assert_matches

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def backward_kernel(grad_out, query, key, value, out, logsumexp, is_causal, scale):
    return BACKWARD(grad_out, query, key, value, out, logsumexp, 0.0, is_causal, scale=scale)


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, group, is_causal, scale):
        from torch.distributed.tensor.experimental._context_parallel._attention import _templated_ring_attention

        out, logsumexp = _templated_ring_attention(group, 2, FORWARD, query, key, value, is_causal, scale=scale)
        ctx.save_for_backward(query, key, value, out, logsumexp)
        ctx.settings = group, is_causal, scale
        return out

    @staticmethod
    def backward(ctx, grad):
        from torch.distributed.tensor.experimental._context_parallel import _attention

        group, is_causal, scale = ctx.settings
        ring = functools.partial(_attention._templated_ring_attention_backward, group, 2, backward_kernel)
        return *ring(grad, "grad_out", *ctx.saved_tensors, is_causal, scale=scale), None, None, None


def scaled_dot_product_attention(query, key, value, dropout_p, is_causal, scale=None):
    """torch wraps this as it would the real one, and hands it DTensors."""
    parts = (tensor.to_local() for tensor in (query, key, value))
    return Ring.apply(*parts, query.device_mesh.get_group(), is_causal, scale)


def on_ring(function, *args, **kwargs):
    from accelerate_kt.context_parallel import context

    with (
        mock.patch.object(context, "uses_ring", lambda device: True),
        mock.patch.object(F, "scaled_dot_product_attention", scaled_dot_product_attention),
    ):
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"checkpointing": "non-reentrant"}, {"style": "right"}),
        ({"kind": "custom"}, {"style": "shifted", "length": 14}),
    ],
)
def test_matches(ranks, model, options):
    assert_matches(ranks(2).run(on_ring, fit_split, model, {}, **options), fit(make_model(**model), **options))


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ({}, {"style": "packed"}, "packed"),
        ({}, {"style": "blocks"}, "custom mask"),
        ({}, {"length": 15}, "multiple of 4"),
        ({"kind": "custom", "mixer": "bidirectional"}, {"style": "shifted"}, "causal model"),
    ],
)
def test_what_the_ring_cannot_take_is_refused(ranks, model, options, words):
    assert_refused(ranks(2).run(on_ring, refusal, fit_split, model, {}, **options), words)


def pad_on_the_last_ranks(style):
    accelerator = make_accelerator(dp=2)
    model = accelerator.prepare(make_model())
    batch = make_batch(0, style if accelerator.data_parallel_shard_rank else "plain")
    batch["labels"] = batch["input_ids"]
    with split(accelerator, batch):
        model(**batch)


@pytest.mark.parametrize(("style", "words"), [("left", "padding_side"), ("right", "labels on padding")])
def test_one_bad_batch_stops_every_rank(ranks, style, words):
    assert_refused(ranks(4).run(on_ring, refusal, pad_on_the_last_ranks, style), words)
