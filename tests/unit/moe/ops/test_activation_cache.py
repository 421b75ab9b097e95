"""`kt_activation_policy`: under gradient checkpointing, the experts run forward once."""

import gc
import os

import pytest
import torch

from accelerate_kt.moe.ops import mlp, recompute
from helpers.models import build
from helpers.training import assert_matches, batch, gradients, make_accelerator, train, train_plain


@pytest.fixture
def forwards(monkeypatch):
    calls, original = [], mlp.Projection.forward
    monkeypatch.setattr(mlp.Projection, "forward", lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


def prepare(policy, **options):
    os.environ["ACCELERATE_KT_ACTIVATION_POLICY"] = f'{{"cpu": "{policy}"}}'
    return make_accelerator().prepare(build(**options)).train()


def loss(model, step):
    return model(input_ids=batch(step), labels=batch(step))["loss"]


@pytest.mark.parametrize("checkpointing", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize(("kind", "mode"), [("granite", "lora"), ("grouped", "full"), ("module_list", "lora")])
def test_several_passes_wait_for_one_backward(forwards, kind, mode, checkpointing):
    results = {}
    for policy in ("recompute", "retain"):
        model = prepare(policy, kind=kind, mode=mode, checkpointing=checkpointing)
        total = loss(model, 0) + 2 * loss(model, 1) + 3 * loss(model, 0)
        forwards.clear()
        total.backward()
        results[policy] = gradients(model)
        assert bool(forwards) == (policy == "recompute")
    torch.testing.assert_close(*results.values(), rtol=0, atol=0)


@pytest.mark.parametrize("through", [lambda weight: weight, lambda weight: weight.data])
def test_a_result_of_other_weights_is_not_used(through):
    results = []
    for policy in ("recompute", "retain"):
        model = prepare(policy, kind="grouped", checkpointing="reentrant")
        loss(model, 0)  # whose backward pass never comes
        with torch.no_grad():
            through(model.layers[0].experts.gate_up_proj).mul_(2)
        loss(model, 0).backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
def test_nothing_is_kept_for_long(checkpointing):
    def kept():
        gc.collect()
        return sum(type(each) is recompute._CachedPass and bool(each.outputs) for each in gc.get_objects())

    before, model = kept(), prepare("retain", kind="grouped", checkpointing=checkpointing)
    loss(model, 0).backward()
    assert kept() == before
    for step in range(20):
        loss(model, step)
    assert kept() - before == (2 * recompute._WAITING if checkpointing == "reentrant" else 0)


def train_retaining(options):
    os.environ["ACCELERATE_KT_ACTIVATION_POLICY"] = '{"cpu": "retain"}'
    return train(options)


@pytest.mark.parametrize("kind", ["qwen", "module_list"])
def test_on_two_ranks(ranks, kind):
    options = {"kind": kind, "mode": "lora", "checkpointing": "non-reentrant"}
    assert_matches(ranks(2).run(train_retaining, options), train_plain(build(**options)))
