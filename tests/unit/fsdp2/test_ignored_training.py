"""Ignored modules on gloo ranks, against one plain process."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from helpers.models import build
from helpers.ranks import heard
from helpers.training import (
    assert_matches,
    batch,
    make_accelerator,
    make_optimizer,
    prepared,
    relative_error,
    resumed,
    train,
    train_plain,
    train_prepared,
    whole,
)

DENSE, DOWN = {"kind": "dense"}, r"model\.layers\.\d+\.mlp\.down_proj"


def train_ignoring(patterns, model_options, optimizer_options=None, fsdp=None, **options):
    fsdp = {"ignored_modules": patterns} | (fsdp or {})
    accelerator, model, optimizer = prepared(model_options, optimizer_options, kt=False, fsdp=fsdp, **options)
    record = train_prepared(accelerator, model, optimizer)
    plain = [p.detach() for p in model.parameters() if not isinstance(p, DTensor)]
    assert accelerator.state.fsdp_plugin.ignored_modules == patterns
    return record, plain


@pytest.mark.parametrize(
    ("patterns", "model", "count", "options"),
    [
        (DOWN, DENSE, 2, {}),
        (DOWN, DENSE, 2, {"gradient_accumulation_steps": 3, "optimizer_options": {"fused": True}}),
        (DOWN, DENSE, 2, {"fsdp": {"activation_checkpointing": True}, "optimizer_options": {"foreach": True}}),
        ("lm_head", DENSE, 1, {"fsdp": {"cpu_ram_efficient_loading": True}}),  # tied to the embedding
        (r".*embed_tokens", DENSE, 1, {"fsdp": {"auto_wrap_policy": None}}),
        (r"model\.layers\.0\.self_attn\.q_proj", {"kind": "dense", "mode": "lora"}, 3, {}),
        (".*", DENSE, 20, {}),
        (r"layers\.\d", {"kind": "grouped", "checkpointing": "reentrant"}, 16, {}),
        (r".*\.experts", {"kind": "module_list", "experts": 8, "reachable": 7}, 80, {"gradient_accumulation_steps": 6}),
    ],
    ids=str,
)
def test_trainable_ignored_modules_match(ranks, patterns, model, count, options):
    (first, own), (second, other) = ranks(2).run(train_ignoring, patterns, model, **options)
    assert len(own) == count
    assert all(map(torch.equal, own, other))
    assert_matches([first, second], train_plain(build(**model)))


@pytest.mark.sampled
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("patterns", [DOWN, ".*norm", "lm_head"])
def test_mixed_precision(ranks, precision, patterns):
    (record, plain), _ = ranks(2).run(train_ignoring, patterns, DENSE, mixed_precision=precision)
    assert {parameter.dtype for parameter in plain} == {torch.float32}
    assert 1e-5 < relative_error(record.grads, train_plain(build(**DENSE)).grads) < 0.05


def scale_losses():
    """Upstream makes a scaler only on a GPU, so this gives it torch's for the CPU."""
    accelerator = make_accelerator(kt=False, fsdp={"ignored_modules": DOWN})
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    model = build(**DENSE)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    ignored, norms = model.model.layers[0].mlp.down_proj.weight, []
    for overflows in (True, False):
        before, ids = ignored.detach().clone(), batch(0).chunk(2)[accelerator.process_index]
        hook = ignored.register_hook(lambda grad, o=overflows: grad / 0 if o and accelerator.process_index else grad)
        accelerator.backward(model(input_ids=ids, labels=ids).loss)
        hook.remove()
        accelerator.scaler.unscale_(optimizer.optimizer)
        norms.append(accelerator.clip_grad_norm_(model.parameters(), 1e9).item())
        optimizer.step()
        optimizer.zero_grad()
        assert torch.equal(ignored, before) == overflows
    return norms[1]


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks):
    assert ranks(2).run(scale_losses) == pytest.approx(train_plain(build(**DENSE), 1).norms * 2, rel=1e-4)


@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_resume(ranks, tmp_path, state_dict_type):
    fsdp = {"ignored_modules": [DOWN, "lm_head"], "state_dict_type": state_dict_type}
    records = ranks(2).run(resumed, tmp_path, DENSE, {"fused": True}, kt=False, fsdp=fsdp)
    assert_matches(records, train_plain(build(**DENSE)))


def step_with_schedule(model, optimizer, ids, clip_values):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        model(input_ids=ids, labels=ids).loss.backward()
        clip_values(model.parameters(), 0.01)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert [group["lr"] for group in optimizer.state_dict()["param_groups"]] == [0.0025]
    return [whole(parameter) for parameter in model.parameters()]


def clip_values_and_schedule():
    accelerator, model, optimizer = prepared(DENSE, {"foreach": True}, kt=False, fsdp={"ignored_modules": DOWN})
    ids = batch(0).chunk(2)[accelerator.process_index]
    return step_with_schedule(model, optimizer, ids, accelerator.clip_grad_value_)


def test_clipping_values_and_a_scheduler(ranks):
    model = build(**DENSE)
    expected = step_with_schedule(model, make_optimizer(model), batch(0), nn.utils.clip_grad_value_)
    torch.testing.assert_close(ranks(2).run(clip_values_and_schedule)[1], expected, rtol=1e-4, atol=1e-5)


def keep_own_experts(folder, only_rank_0_loads, state_dict_type):
    model = build("grouped", "frozen", seed=torch.distributed.get_rank())
    own = model.layers[0].experts.down_proj.clone()
    fsdp = {"cpu_ram_efficient_loading": only_rank_0_loads, "state_dict_type": state_dict_type}
    accelerator = make_accelerator(kt=False, fsdp={"ignored_modules": r".*\.experts"} | fsdp)
    with heard() as said:
        model, optimizer = accelerator.prepare(model, make_optimizer(model))
    train_prepared(accelerator, model, optimizer, range(1))
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    assert torch.equal(model.layers[0].experts.down_proj, own)
    return said


@pytest.mark.parametrize("options", [(False, "SHARDED_STATE_DICT"), (True, "FULL_STATE_DICT")], ids=str)
def test_frozen_experts_that_differ_by_rank_are_left_as_they_are(ranks, tmp_path, options):
    (message,), _ = ranks(2).run(keep_own_experts, tmp_path, *options)
    assert "`layers.0.experts.gate_up_proj` differs between ranks, and each keeps its own" in message


def load_on_rank_0_alone(folder):
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    accelerator = make_accelerator(kt=False, fsdp={"ignored_modules": [r".*\.experts", "lm_head"]})
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    for parameter in model.parameters() if accelerator.process_index else ():
        parameter.data.zero_()  # as older releases of Transformers leave them
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." not in name)
    return train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))


def test_ranks_that_load_nothing_get_the_ignored_weights(ranks, tmp_path):
    build("granite").save_pretrained(tmp_path)
    assert_matches(ranks(2).run(load_on_rank_0_alone, tmp_path), train_plain(build("granite", "frozen")))


def test_ignoring_what_holds_host_experts(ranks):
    options = {"kind": "qwen", "mode": "lora"}
    records = ranks(2).run(train, options, fsdp={"ignored_modules": r".*\.mlp"})
    assert_matches(records, train_plain(build(**options)))


def build_unlike_models():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2 + torch.distributed.get_rank()))
    with pytest.raises(ValueError, match=r"Rank 1 lacks rank 0's `1\.weight`.*register_fsdp2_rank_local_parameters"):
        make_accelerator(kt=False, fsdp={"ignored_modules": "1"}).prepare(model)


def test_replicas_of_different_shapes_are_refused_on_every_rank(ranks):
    ranks(2).run(build_unlike_models)
