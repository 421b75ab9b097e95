"""Training with host experts gives what one plain PyTorch process gives."""

from contextlib import closing

import pytest
import torch
from accelerate import ParallelismConfig

import accelerate_kt
from helpers.models import build
from helpers.training import (
    assert_matches,
    make_accelerator,
    prepared,
    relative_error,
    train,
    train_plain,
    train_prepared,
)

KINDS = ["qwen", "granite", "gpt_oss", "grouped", "transposed", "module_list"]
MODES = ["frozen", "lora", "full"]


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_plain_pytorch(ranks, kind, mode, size):
    options = {"kind": kind, "mode": mode, "experts": 5}
    assert_matches(ranks(size).run(train, options), train_plain(build(**options)))


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("kind", ["grouped", "module_list"])
@pytest.mark.parametrize(
    "layout",
    [{"experts": 6}, {"experts": 2}, {"experts": 7, "reachable": 2}],
    ids=["even", "a rank has no experts", "two ranks get no tokens"],
)
def test_three_ranks(ranks, kind, mode, layout):
    options = {"kind": kind, "mode": mode, **layout}
    assert_matches(ranks(3).run(train, options), train_plain(build(**options)))


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("checkpointing", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize(("kind", "mode"), [("qwen", "lora"), ("gpt_oss", "full"), ("module_list", "lora")])
def test_gradient_checkpointing(ranks, kind, mode, checkpointing, size):
    options = {"kind": kind, "mode": mode, "experts": 9}
    records = ranks(size).run(train, options | {"checkpointing": checkpointing}, gradient_accumulation_steps=6)
    assert_matches(records, train_plain(build(**options)))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["granite", "module_list"])
@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 3},
        {"optimizer_options": {"fused": True}},
        {"optimizer_options": {"foreach": True}},
        {"fsdp": {"cpu_ram_efficient_loading": True}},
        {"fsdp": {"cpu_offload": True}},
        {"fsdp": {"activation_checkpointing": True}},
        {"fsdp": {"auto_wrap_policy": "no_wrap"}},
        {"dynamo_backend": "eager"},
    ],
    ids=str,
)
def test_with_other_features(ranks, kind, options):
    assert_matches(ranks(2).run(train, {"kind": kind}, **options), train_plain(build(kind)))


def test_fsdp_unit_inside_a_block_of_module_list_experts(ranks):
    fsdp = {"transformer_cls_names_to_wrap": ["Mlp"]}
    options = {"kind": "module_list", "experts": 9}
    records = ranks(2).run(train, options, fsdp=fsdp, gradient_accumulation_steps=6)
    assert_matches(records, train_plain(build(**options)))


def train_with_adagrad(kind):
    accelerator, model = make_accelerator(), build(kind)
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)
    return train_prepared(accelerator, *accelerator.prepare(model, optimizer))


@pytest.mark.parametrize("kind", ["grouped", "module_list"])
def test_optimizer_with_state_before_its_first_step(ranks, kind):
    model = build(kind)
    expected = train_plain(model, optimizer=torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1))
    assert_matches(ranks(2).run(train_with_adagrad, kind), expected)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("kind", ["granite", "module_list"])
def test_mixed_precision_from_a_bf16_checkpoint(ranks, kind, mode, size):
    # Two experts, both always chosen: rounding cannot change the routing.
    options = {"kind": kind, "mode": mode, "experts": 2, "dtype": torch.bfloat16}
    records = ranks(size).run(train, options, mixed_precision="bf16")
    expected = train_plain(build(**options).float())

    torch.testing.assert_close(records[0].losses, expected.losses, rtol=0.02, atol=0)
    on_host = {name: grad for name, grad in expected.grads.items() if ".experts." in name}
    assert relative_error({n: g for record in records for n, g in record.grads.items()}, on_host) < 0.05
    for name, weight in records[0].weights.items():
        if ".experts." in name:
            assert weight.dtype == (torch.float32 if name in on_host else torch.bfloat16), name


def held_by_this_rank(options):
    _, model, _ = prepared(options)
    experts = [p for name, p in model.named_parameters() if ".experts." in name]
    stored = sum(getattr(p, "_local_tensor", p).untyped_storage().nbytes() for p in experts)
    return accelerate_kt.describe(model), stored


@pytest.mark.parametrize("kind", ["qwen", "module_list"])
def test_each_rank_holds_its_share(ranks, kind):
    options = {"kind": kind, "experts": 5}
    alone, total = held_by_this_rank(options)
    assert (alone.expert_layers, alone.experts, alone.local_experts, alone.host_bytes) == (2, 10, 10, total)
    for (summary, stored), count in zip(ranks(2).run(held_by_this_rank, options), (3, 2), strict=True):
        assert (summary.expert_layers, summary.experts, summary.local_experts) == (2, 10, 2 * count)
        assert stored == summary.host_bytes == total * count // 5


def train_with_replicated_shards(kind):
    return train({"kind": kind}, parallelism_config=ParallelismConfig(dp_replicate_size=2, dp_shard_size=2))


def test_hsdp_counts_each_replicated_gradient_once(ranks):
    with closing(ranks(4)) as pool:
        assert_matches(pool.run(train_with_replicated_shards, "qwen"), train_plain(build("qwen")))
