"""Streamed experts against the CPU's: on torch's `lazy` device, on a stand-in with late copies, and on a GPU."""

import copy
import os
import random
import re
import sys
from contextlib import contextmanager

import pytest
import torch

import accelerate_kt
from accelerate_kt.experts import choosing_device, schedule, streaming
from accelerate_kt.experts.arithmetic import Projection
from accelerate_kt.experts.kernel import Options, run_experts
from accelerate_kt.experts.streaming import Streamer
from helpers import late_device
from helpers.commands import ROOT, run
from helpers.loading import narrowed
from helpers.models import build
from helpers.training import assert_matches, batch, make_accelerator, make_optimizer, train_plain, train_prepared
from test_devices import assert_placed
from test_gemm import FORMS, random_stack
from test_kernel import gated

CPU = torch.device("cpu")


class LateStreamer(Streamer):
    def __init__(self, place=CPU, threshold=0):
        self.late = late_device.LateDevice()
        super().__init__(place, threshold, self.late)

    @contextmanager
    def crossing(self, *args):
        with self.late, super().crossing(*args) as there:
            yield there


def one_layer(form, streamer, seed=0):
    random.seed(seed)
    torch.manual_seed(seed)
    stacks = random_stack(form, 9, 64, 32), random_stack(form, 9, 32, 32)
    up, down = (stack.mT if stack.shape[2] != 32 else stack for stack in stacks)
    up, down = (
        Projection(w, torch.randn(9, w.shape[1]), torch.randn(9, 2, 32), torch.randn(9, 2, w.shape[1]).mT)
        for w in (up, down)
    )
    place = "cpu" if streamer is None else streamer.device
    tokens, weights, upstream = (
        t.to(place) for t in (torch.randn(20, 32) / 30, torch.rand(20, 2), torch.randn(20, 32))
    )
    choices = (torch.rand(20, 2) ** 2 * 8).long()  # some experts are busy, and the last is idle
    leaves = [t.requires_grad_() for t in (tokens, weights, *up, *down) if getattr(t, "dtype", None) == torch.float32]
    result = run_experts(tokens, choices, weights, up, gated, down, Options(streamer))
    return [tensor.cpu() for tensor in (result, *torch.autograd.grad(result, leaves, upstream))]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.fixture
def _small_groups(monkeypatch):
    monkeypatch.setattr(schedule, "STREAMED_ROWS", 6)  # so that every buffer is used again


@pytest.mark.usefixtures("_small_groups")
@pytest.mark.parametrize("threshold", [0, 5, 100])
@pytest.mark.parametrize("form", FORMS)
def test_copies_that_finish_late(form, threshold):
    streamer = LateStreamer(threshold=threshold)
    for seed in range(2):
        assert_same(one_layer(form, streamer, seed), one_layer(form, None, seed))
    assert bool(streamer.late.copies) == (threshold < 100)


@pytest.mark.usefixtures("_small_groups")
@pytest.mark.parametrize(
    ("owner", "name", "nothing"),
    [
        (late_device.Stream, "wait_stream", lambda *_: None),
        (late_device.Stream, "record_event", lambda _: None),
        (Streamer, "collect_grads", lambda _: None),
    ],
)
def test_the_stand_in_notices_each_missing_wait(monkeypatch, owner, name, nothing):
    monkeypatch.setattr(owner, name, nothing)
    with pytest.raises(AssertionError):
        assert_same(one_layer("float32", LateStreamer(), seed=3), one_layer("float32", None, seed=3))


def test_buffers_do_not_grow_with_the_number_of_experts(monkeypatch):
    monkeypatch.setattr(schedule, "STREAMED_WEIGHTS", 2 * 3 * 32 * 32)
    sizes = []
    for experts in (8, 80):
        streamer, choices = LateStreamer(), torch.arange(experts)[:, None]
        up, down = Projection(torch.randn(experts, 64, 32)), Projection(torch.randn(experts, 32, 32))
        run_experts(torch.randn(experts, 32), choices, torch.ones(experts, 1), up, gated, down, Options(streamer))
        sizes.append([(len(slot._buffer), sum(t.nbytes for t in slot.in_use)) for slot in streamer._slots])
    assert sizes[0] == sizes[1]
    assert len(sizes[0]) == streaming.IN_FLIGHT


@pytest.mark.parametrize("form", FORMS[1:])
def test_every_format_is_widened_on_the_device(device, form):
    assert_same(one_layer(form, Streamer(torch.device(device), 6)), one_layer(form, None))


def set_variables(**settings):
    os.environ.update({f"ACCELERATE_KT_{name.upper()}": str(value) for name, value in settings.items() if value})


@pytest.mark.parametrize(
    ("kind", "mode", "choice", "form", "checkpointing"),
    [("stacked", "full", "gpu", None, "non-reentrant"), ("listed", "lora", "auto", "int4", None)],
)
def test_trains_as_on_the_cpu(device, kind, mode, choice, form, checkpointing):
    set_variables(expert_device=choice, stream_threshold=60, expert_weight_format=form)
    options = {"experts": 2, "checkpointing": checkpointing if device != "lazy" else None}
    accelerator = make_accelerator(cpu=False)
    model = accelerator.prepare(build(kind, mode, **options))
    assert_placed(model, device)
    assert accelerate_kt.describe(model).stream_threshold == {"gpu": 0, "auto": 60}[choice]
    record = train_prepared(accelerator, model, accelerator.prepare(make_optimizer(model)), range(1))
    assert_matches([record], train_plain(narrowed(build(kind, mode, **options), form), steps=1), tolerance=1e-4)


@contextmanager
def on_stand_in(streamer=LateStreamer):
    original, choosing_device.streamer_for = choosing_device.streamer_for, streamer
    try:
        yield
    finally:
        choosing_device.streamer_for = original


def prepare_on_stand_in(options, streamer=LateStreamer, **settings):
    set_variables(**settings)
    with on_stand_in(streamer):
        accelerator, model = make_accelerator(), build(**options)
        return accelerator, *accelerator.prepare(model, make_optimizer(model))


def train_on_stand_in(options, settings):
    accelerator, model, optimizer = prepare_on_stand_in(options, **settings)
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
        (1, {"kind": "listed", "mode": "full", "checkpointing": "non-reentrant"}, {"expert_device": "gpu"}),
        (2, {"kind": "qwen", "mode": "lora"}, {"expert_device": "gpu", "expert_weight_format": "int8"}),
        (2, {"kind": "listed", "mode": "lora"}, {"expert_device": "auto", "stream_threshold": 15}),
        (
            3,
            {"kind": "granite", "mode": "full", "checkpointing": "non-reentrant"},
            {"expert_device": "auto", "stream_threshold": 30, "activation_policy": '{"cpu": "retain"}'},
        ),
    ],
)
def test_trains_with_late_copies_on_any_number_of_ranks(ranks, size, options, settings):
    records, groups = zip(*ranks(size).run(train_on_stand_in, options, settings), strict=True)
    assert_matches(records, train_plain(narrowed(build(**options), settings.get("expert_weight_format"))))
    if size > 1:
        assert set(map(frozenset, groups)) == {frozenset([True])}  # tokens travel on the device's group


def test_gpu_without_one_is_an_error_and_auto_uses_the_cpu():
    set_variables(expert_device="gpu")
    with pytest.raises(ValueError, match="`kt_expert_device` is gpu, but this job has no GPU"):
        make_accelerator().prepare(build())
    set_variables(expert_device="auto")
    assert accelerate_kt.describe(make_accelerator().prepare(build())).stream_threshold is None


@pytest.mark.parametrize("kind", ["qwen", "listed"])
def test_a_device_that_computes_otherwise_stops_the_job(monkeypatch, kind):
    monkeypatch.setattr(streaming, "_widened", lambda stack, dtype: stack if stack is None else stack.roll(1, 1))
    with pytest.raises(RuntimeError, match=r"% from the CPU's.*`kt_expert_device` to cpu"):
        prepare_on_stand_in({"kind": kind}, expert_device="gpu")


def test_the_threshold_is_where_the_two_times_cross(monkeypatch):
    now = [0.0]

    class Layer:
        def trial(self, tokens, dtype, streamer):
            now[0] += 0.002 + tokens / 1000 if streamer is None else 0.3015

    monkeypatch.setattr(choosing_device.time, "perf_counter", lambda: now[0])
    assert choosing_device._break_even(Layer(), LateStreamer(), torch.float32) == 300


@pytest.mark.parametrize(("by_hand", "expected"), [(None, 31), (7, 7)])
def test_a_checkpoint_keeps_a_measured_threshold(monkeypatch, tmp_path, announced, by_hand, expected):
    monkeypatch.setattr(choosing_device, "_break_even", lambda *_: 31)
    accelerator, *_ = prepare_on_stand_in({"mode": "lora"}, expert_device="auto")
    assert "an expert with 31 tokens or more is streamed" in announced()[0]
    accelerator.save_state(tmp_path)
    monkeypatch.setattr(choosing_device, "_break_even", lambda *_: 45)
    accelerator, model, _ = prepare_on_stand_in({"mode": "lora"}, stream_threshold=by_hand)
    accelerator.load_state(tmp_path)
    assert accelerate_kt.describe(model).stream_threshold == expected


def test_a_streamed_model_can_be_copied(device):
    set_variables(expert_device="gpu")
    model, ids = make_accelerator(cpu=False).prepare(build("stacked", experts=2)), batch(0).to(device)
    losses = [each(input_ids=ids, labels=ids)["loss"].item() for each in (model, copy.deepcopy(model))]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_checkpointed_activations_can_stay_on_the_host(monkeypatch, place):
    if place == "cpu":  # only an accelerator's driver can lock pages
        monkeypatch.setattr("transformers.modeling_utils.save_on_cpu", lambda **_: torch.autograd.graph.save_on_cpu())
    set_variables(expert_device="gpu", activation_policy='{"cpu": "retain"}')
    model, accelerator = build("qwen", "lora"), make_accelerator(cpu=place == "cpu")
    model.gradient_checkpointing_enable(offload=True)
    with on_stand_in(LateStreamer if place == "cpu" else Streamer):
        prepared = accelerator.prepare(model, make_optimizer(model))
    assert_matches([train_prepared(accelerator, *prepared)], train_plain(build("qwen", "lora")), tolerance=1e-4)


@pytest.mark.commands
def test_the_benchmark_runs_on_the_stand_in():
    output = run(sys.executable, ROOT / "benchmarks" / "streaming.py", CUDA_VISIBLE_DEVICES="").stdout
    assert len(re.findall(r"(?m)^\| .* \| \d+ \| [\d,]+ \| 0.0 GB", output)) == 5 * 2
    assert len(re.findall(r"(?m)^\| gpu .* \d+% \|", output)) == 2
