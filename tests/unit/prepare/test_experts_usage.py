"""What people do with a prepared model, besides training it."""

import copy

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import KTransformersPlugin
from torch import nn

import accelerate_kt
from helpers.models import build, lora_config
from helpers.training import (
    assert_matches,
    batch,
    gradients,
    make_accelerator,
    make_optimizer,
    prepared,
    train_plain,
    train_prepared,
)


class ClampedSilu(nn.SiLU):
    def forward(self, gate):
        return super().forward(gate.clamp(max=0.01))


def hooked_silu():
    silu = nn.SiLU()
    silu.register_forward_hook(lambda module, inputs, output: output * 2)
    return silu


@pytest.mark.parametrize("activation", [nn.SiLU, ClampedSilu, hooked_silu, lambda: nn.ELU(inplace=True)])
def test_only_a_stock_silu_is_fused_and_others_may_work_in_place(activation):
    def with_activation(act_fn):
        model = build("qwen", "full")
        for experts in (layer.mlp.experts for layer in model.model.layers):
            experts.act_fn = act_fn
            experts.gate_up_proj = nn.Parameter(torch.randn(len(experts.down_proj), 32, 16) / 4)  # whole vectors
            experts.down_proj = nn.Parameter(torch.randn(len(experts.down_proj), 16, 16) / 4)
        return model

    reference = activation()
    reference.inplace = False  # autograd refuses that on half of a tensor
    expected = train_plain(with_activation(reference))
    accelerator, model = make_accelerator(), with_activation(activation())
    assert_matches([train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))], expected)


def scaling_in_place(kind):
    model = build(kind, "full")
    for name, module in model.named_modules():
        if name.endswith((".experts", ".w2")) and not isinstance(module, nn.ModuleList):
            module.register_forward_hook(lambda module, inputs, output: output.mul_(1.5))
    return model


def train_scaling_in_place(kind):
    accelerator, model = make_accelerator(), scaling_in_place(kind)
    return train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))


@pytest.mark.parametrize(("kind", "size"), [("qwen", 1), ("qwen", 2), ("module_list", 1)])
def test_a_model_may_write_into_its_experts_output(ranks, kind, size):
    assert_matches(ranks(size).run(train_scaling_in_place, kind), train_plain(scaling_in_place(kind)))


def generate(model, rank):
    prompt = batch(0)[rank : rank + 1, : 3 + rank]
    return model.eval().generate(input_ids=prompt, max_new_tokens=3 + 2 * rank, do_sample=False)


def evaluate_generate_and_train(options, backend):
    accelerator, model, optimizer = prepared(options, dynamo_backend=backend)
    tokens = generate(accelerator.unwrap_model(model), accelerator.process_index)
    with torch.no_grad():
        loss = model(input_ids=batch(0), labels=batch(0)).loss
    return tokens, loss, train_prepared(accelerator, model, optimizer)


@pytest.mark.parametrize(
    ("mode", "size", "backend"),
    [("lora", 1, "no"), ("lora", 2, "no"), ("full", 1, "no"), ("full", 2, "no"), ("full", 2, "eager")],
)
def test_generation_and_evaluation_before_training(ranks, mode, size, backend):
    options = {"kind": "granite", "mode": mode}
    results, plain = ranks(size).run(evaluate_generate_and_train, options, backend), build(**options)
    for rank, (tokens, loss, _) in enumerate(results):
        assert tokens.tolist() == generate(plain, rank).tolist()
        torch.testing.assert_close(loss, plain(input_ids=batch(0), labels=batch(0)).loss)
    assert_matches([record for *_, record in results], train_plain(plain))


def with_two_adapters():
    model = build("qwen", "lora", experts=5)
    model.add_adapter("other", lora_config("qwen", r=2, use_rslora=True, rank_pattern={"gate_up_proj": 4}))
    return model


@torch.no_grad()
def switch_adapters(model):
    outputs = [model(input_ids=batch(0)).logits]
    with model.disable_adapter():
        outputs.append(model(input_ids=batch(0)).logits)
    for adapters in ("other", ["default", "other"]):
        model.base_model.set_adapter(adapters)
        outputs.append(model(input_ids=batch(0)).logits)
    return outputs


def switch_prepared_adapters():
    return switch_adapters(make_accelerator().prepare(with_two_adapters()))


@pytest.mark.parametrize("size", [1, 2])
def test_peft_still_switches_adapters(ranks, size):
    expected = switch_adapters(with_two_adapters())
    for outputs in ranks(size).run(switch_prepared_adapters):
        torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-4)


def train_in_stages(options):
    accelerator = make_accelerator()
    model = accelerator.prepare(build(**options))
    return train_prepared(accelerator, model, accelerator.prepare(make_optimizer(model)))


@pytest.mark.parametrize("size", [1, 2])
def test_model_then_optimizer(ranks, size):
    options = {"kind": "qwen", "mode": "lora"}
    assert_matches(ranks(size).run(train_in_stages, options), train_plain(build(**options)))


def clip(kind, how, through_torch):
    accelerator, model, _ = prepared({"kind": kind})
    accelerator.backward(model(input_ids=batch(0), labels=batch(0))["loss"])
    clipper = nn.utils if through_torch else accelerator
    if how == "value":
        return clipper.clip_grad_value_(model.parameters(), 0.01), gradients(model)
    return clipper.clip_grad_norm_(model.parameters(), 0.01, how), gradients(model)


@pytest.mark.sampled
@pytest.mark.parametrize("through_torch", [False, True])
@pytest.mark.parametrize("how", ["value", 1, float("inf")])
@pytest.mark.parametrize("kind", ["grouped", "module_list"])
def test_other_ways_to_clip(ranks, kind, how, through_torch):
    model = build(kind)
    model(input_ids=batch(0), labels=batch(0))["loss"].backward()
    clip_plain = (
        nn.utils.clip_grad_value_ if how == "value" else lambda p, limit: nn.utils.clip_grad_norm_(p, limit, how)
    )
    norm = clip_plain(model.parameters(), 0.01)
    results = ranks(2).run(clip, kind, how, through_torch)
    torch.testing.assert_close([result[0] for result in results], [norm, norm])
    torch.testing.assert_close(results[0][1] | results[1][1], gradients(model), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("kind", ["qwen", "module_list"])
def test_a_copy_of_a_prepared_model_is_independent(kind):
    accelerator, model, optimizer = prepared({"kind": kind, "mode": "lora"})
    snapshot = copy.deepcopy(model)
    train_prepared(accelerator, model, optimizer)
    assert_matches([train_plain(snapshot)], train_plain(build(kind, "lora")))


@pytest.mark.parametrize("mode", ["frozen", "lora", "full"])
@pytest.mark.parametrize("kind", ["qwen", "module_list"])
def test_one_summary(announced, kind, mode):
    assert accelerate_kt.describe(build(kind, mode)).expert_layers == 0
    accelerator, model, _ = prepared({"kind": kind, "mode": mode})
    accelerator.prepare(model)
    summary = accelerate_kt.describe(model)
    assert (summary.expert_layers, summary.mode) == (2, mode)
    (message,) = announced()
    assert str(summary) in message


def test_settings_reach_the_engine_and_unused_ones_are_named(announced, monkeypatch):
    monkeypatch.setenv("ACCELERATE_KT_BACKEND", "AMXBF16")
    monkeypatch.setenv("ACCELERATE_KT_NUM_THREADS", "5")
    settings = {"kt_num_threads": 3, "lora_rank": 8, "kt_expert_modules": r"model\.layers\.1\.mlp\.experts"}
    accelerator = Accelerator(cpu=True, kt_config=KTransformersPlugin(enabled=True, kt_config=settings))
    model = accelerator.prepare(build("qwen", "lora"))
    assert torch.get_num_threads() == 3
    assert accelerate_kt.describe(model).expert_layers == 1
    assert "does not use kt_backend, kt_lora_rank" in announced()[1]


def test_a_list_is_found_by_its_router_whatever_its_name():
    model = build("module_list")
    for layer in model.layers:
        layer.mlps = layer._modules.pop("experts")
    assert accelerate_kt.describe(make_accelerator().prepare(model)).expert_layers == 2


def test_a_dense_model_may_accompany_the_moe():
    teacher, student = make_accelerator().prepare(build("dense"), build("qwen"))
    assert [accelerate_kt.describe(model).expert_layers for model in (teacher, student)] == [0, 2]


def loop_written_for_ddp(kind, distributed=True):
    """Keeps its own list of parameters, clears gradients through the model, and uses another branch on each rank."""
    model = build(kind)
    model.branches = nn.ParameterList([torch.ones(3), torch.ones(3)])
    model.register_buffer("mask", torch.ones(1, 4).expand(3, 4), persistent=False)
    model.register_forward_hook(lambda m, _, out: out["loss"] + sum(m.branches[i].square().sum() * w for i, w in used))
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.5)
    used, read_weights = [(0, 0.5), (1, 1.0)], model.state_dict
    if distributed:
        accelerator = make_accelerator()
        model, optimizer = accelerator.prepare(model, optimizer)
        used, read_weights = (
            [[(0, 1.0)], [(1, 2.0)]][accelerator.process_index],
            lambda: accelerator.get_state_dict(model),
        )
    for step in range(3):
        loss = model(input_ids=batch(step), labels=batch(step))
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
    return dict(read_weights())


@pytest.mark.parametrize("kind", ["granite", "module_list"])
def test_habits_from_ddp(ranks, kind):
    torch.testing.assert_close(ranks(2).run(loop_written_for_ddp, kind)[0], loop_written_for_ddp(kind, False))


@pytest.mark.parametrize("kind", ["grouped", "module_list"])
def test_the_default_device_does_not_reach_the_host(kind):
    _, model, _ = prepared({"kind": kind})
    ids, plain = batch(0), build(kind)
    with torch.device("meta"):
        model(input_ids=ids, labels=ids)["loss"].backward()
    plain(input_ids=ids, labels=ids)["loss"].backward()
    torch.testing.assert_close(gradients(model), gradients(plain))
