"""Streamed experts against the CPU's."""

import copy
import os
import random
import re
import sys

import pytest
import torch
from accelerate import Accelerator

import accelerate_kt
from accelerate_kt.moe import calibration
from accelerate_kt.moe.ops import mlp, schedule, streaming
from accelerate_kt.moe.ops.autograd import Options, run_experts
from accelerate_kt.moe.ops.mlp import Projection
from accelerate_kt.moe.ops.streaming import Streamer
from helpers.commands import ROOT, run
from helpers.gemm import FORMATS, gated, random_stack
from helpers.loading import rounded_to
from helpers.models import build
from helpers.training import (
    assert_matches,
    assert_placed,
    batch,
    make_accelerator,
    make_optimizer,
    train_plain,
    train_prepared,
)

GPU = torch.device("cuda", 0)


def one_layer(format, streamer, seed=0, dropout=(0, 0)):
    random.seed(seed)
    torch.manual_seed(seed)
    stacks = random_stack(format, 9, 64, 32), random_stack(format, 9, 32, 32)
    up, down = (stack.mT if stack.shape[2] != 32 else stack for stack in stacks)
    up, down = (
        Projection(w, torch.randn(9, w.shape[1]), torch.randn(9, 2, 32), torch.randn(9, 2, w.shape[1]).mT)
        for w in (up, down)
    )
    place = "cpu" if streamer is None else streamer.device
    tokens, weights, upstream = (
        t.to(place) for t in (torch.randn(20, 32) / 30, torch.rand(20, 2), torch.randn(20, 32))
    )
    topk_ids = (torch.rand(20, 2) ** 2 * 8).long()  # some experts are busy, and the last is idle
    leaves = [t.requires_grad_() for t in (tokens, weights, *up, *down) if getattr(t, "dtype", None) == torch.float32]
    result = run_experts(tokens, topk_ids, weights, up, gated, down, Options(streamer, dropout=dropout))
    return [tensor.cpu() for tensor in (result, *torch.autograd.grad(result, leaves, upstream))]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.fixture
def _small_groups(monkeypatch):
    monkeypatch.setattr(schedule, "STREAMED_ROWS", 6)  # so that every buffer is used again


@pytest.mark.usefixtures("_small_groups")
@pytest.mark.parametrize("threshold", [0, 5, 100])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_what_the_cpu_does(format, threshold):
    streamer = Streamer(GPU, threshold)
    for seed in range(2):
        assert_same(one_layer(format, streamer, seed), one_layer(format, None, seed))
    assert any(len(buffer._bytes) for buffer in streamer._buffers) == (threshold < 100)


@pytest.mark.usefixtures("_small_groups")
@pytest.mark.parametrize("threshold", [0, 5])
def test_dropout_gives_what_the_cpu_does_with_the_same_masks(monkeypatch, threshold):
    def streamed():
        return one_layer("float32", Streamer(GPU, threshold), dropout=(0.3, 0.5))

    assert_same(streamed(), streamed())  # with the GPU's own generator

    def by_position(self, group, inputs):
        columns = torch.arange(32, device=group.positions.device)
        return ((group.positions[:, None] + columns) % 3 > 0) / (1 - self.p)

    monkeypatch.setattr(mlp.Dropout, "mask", by_position)
    assert_same(streamed(), one_layer("float32", None, dropout=(0.3, 0.5)))


def test_buffers_do_not_grow_with_the_number_of_experts(monkeypatch):
    monkeypatch.setattr(schedule, "STREAMED_WEIGHTS", 2 * 3 * 32 * 32)
    sizes = []
    for experts in (8, 80):
        streamer, topk_ids = Streamer(GPU), torch.arange(experts)[:, None]
        up, down = Projection(torch.randn(experts, 64, 32)), Projection(torch.randn(experts, 32, 32))
        tokens, weights = torch.randn(experts, 32, device=GPU), torch.ones(experts, 1, device=GPU)
        run_experts(tokens, topk_ids, weights, up, gated, down, Options(streamer))
        sizes.append([(len(each._bytes), sum(t.nbytes for t in each.uploads)) for each in streamer._buffers])
    assert sizes[0] == sizes[1]
    assert len(sizes[0]) == streaming.IN_FLIGHT


def set_variables(**settings):
    os.environ.update({f"ACCELERATE_KT_{name.upper()}": str(value) for name, value in settings.items() if value})


def prepare(options, **settings):
    set_variables(**settings)
    accelerator, model = Accelerator(kt_config=accelerate_kt.KTransformersPlugin(enabled=True)), build(**options)
    return accelerator, *accelerator.prepare(model, make_optimizer(model))


def train(options, settings):
    accelerator, model, optimizer = prepare(options, **settings)
    assert_placed(model)
    groups, original = [], torch.distributed.all_to_all_single

    def all_to_all(result, rows, *args, group):
        groups.append((rows.shape[1:], group is torch.distributed.group.WORLD))
        return original(result, rows, *args, group=group)

    torch.distributed.all_to_all_single = all_to_all
    try:
        return train_prepared(accelerator, model, optimizer), {
            on_world for shape, on_world in groups if shape in ((16,), ())
        }
    finally:
        torch.distributed.all_to_all_single = original


@pytest.mark.parametrize(
    ("size", "options", "settings"),
    [
        (1, {"kind": "gpt_oss", "mode": "full", "checkpointing": "reentrant"}, {"expert_device": "auto"}),
        (1, {"kind": "module_list", "mode": "full", "checkpointing": "non-reentrant"}, {"expert_device": "gpu"}),
        (
            1,
            {"kind": "module_list", "mode": "lora"},
            {"expert_device": "auto", "stream_threshold": 30, "expert_weight_format": "int4"},
        ),
        (2, {"kind": "qwen", "mode": "lora"}, {"expert_device": "gpu", "expert_weight_format": "int8"}),
        (2, {"kind": "module_list", "mode": "lora"}, {"expert_device": "auto", "stream_threshold": 15}),
        (
            2,
            {"kind": "granite", "mode": "full", "checkpointing": "non-reentrant"},
            {"expert_device": "auto", "stream_threshold": 30, "activation_policy": '{"cpu": "retain"}'},
        ),
    ],
)
def test_trains_as_on_the_cpu(ranks, size, options, settings):
    records, groups = zip(*ranks(size).run(train, options, settings), strict=True)
    assert_matches(records, train_plain(rounded_to(build(**options), settings.get("expert_weight_format"))), 1e-4)
    if size > 1:
        assert set(map(frozenset, groups)) == {frozenset([True])}  # tokens travel on the device's group


@pytest.mark.parametrize("kind", ["qwen", "module_list"])
def test_a_device_that_computes_otherwise_stops_the_job(monkeypatch, kind):
    monkeypatch.setattr(streaming, "_upcast", lambda stack, dtype: stack if stack is None else stack.roll(1, 1))
    with pytest.raises(RuntimeError, match=r"% from the CPU's.*`kt_expert_device` to cpu"):
        prepare({"kind": kind}, expert_device="gpu")


def test_the_threshold_is_where_the_two_times_cross(monkeypatch):
    now = [0.0]

    class Layer:
        def trial(self, tokens, dtype, streamer):
            now[0] += 0.002 + tokens / 1000 if streamer is None else 0.3015

    monkeypatch.setattr(calibration.time, "perf_counter", lambda: now[0])
    assert calibration._break_even(Layer(), Streamer(GPU), torch.float32) == 300


@pytest.mark.parametrize(("by_hand", "expected"), [(None, 31), (7, 7)])
def test_a_checkpoint_keeps_a_measured_threshold(monkeypatch, tmp_path, announced, by_hand, expected):
    monkeypatch.setattr(calibration, "_break_even", lambda *_: 31)
    accelerator, *_ = prepare({"mode": "lora"}, expert_device="auto")
    assert "an expert with 31 tokens or more is streamed" in announced()[0]
    accelerator.save_state(tmp_path)
    monkeypatch.setattr(calibration, "_break_even", lambda *_: 45)
    accelerator, model, _ = prepare({"mode": "lora"}, stream_threshold=by_hand)
    accelerator.load_state(tmp_path)
    assert accelerate_kt.describe(model).stream_threshold == expected


def test_a_streamed_model_can_be_copied():
    set_variables(expert_device="gpu")
    model, ids = make_accelerator(cpu=False).prepare(build("grouped", experts=2)), batch(0).to(GPU)
    losses = [each(input_ids=ids, labels=ids)["loss"].item() for each in (model, copy.deepcopy(model))]
    assert losses[0] == losses[1]


def test_checkpointed_activations_can_stay_on_the_host():
    set_variables(expert_device="gpu", activation_policy='{"cpu": "retain"}')
    model, accelerator = build("qwen", "lora"), make_accelerator(cpu=False)
    model.gradient_checkpointing_enable(offload=True)
    prepared = accelerator.prepare(model, make_optimizer(model))
    assert_matches([train_prepared(accelerator, *prepared)], train_plain(build("qwen", "lora")), tolerance=1e-4)


def test_the_benchmark_runs_at_a_tiny_size():
    output = run(sys.executable, ROOT / "benchmarks" / "streaming.py", "--tiny").stdout
    assert len(re.findall(r"(?m)^\| .* \| \d+ \| [\d,]+ \| 0.\d GB", output)) == 5 * 2
    assert len(re.findall(r"(?m)^\| gpu .* \d+% \|", output)) == 2
