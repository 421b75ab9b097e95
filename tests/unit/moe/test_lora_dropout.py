"""LoRA dropout on grouped experts means what it does on a linear layer, and its masks repeat."""

import json
import random

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from accelerate_kt.config.choice import plugin_in_force
from accelerate_kt.moe.ops import mlp, schedule
from accelerate_kt.moe.ops.autograd import Options, run_experts
from accelerate_kt.moe.ops.mlp import Projection, swiglu
from helpers.exports import export
from helpers.loading import launched, load, save_checkpoint
from helpers.training import batch, make_accelerator, make_optimizer, train_prepared


@pytest.mark.parametrize("seed", range(8))
def test_matches_linear_layers_with_the_same_masks(monkeypatch, seed):
    pick, experts, hidden, inner, count = random.Random(seed).choice, 5, 32, 16, 40
    dropout, masks, draw = (pick([0, 0.3]), pick([0.05, 0.5, 1])), {}, mlp.Dropout.mask
    monkeypatch.setattr(schedule, "_VALUES_PER_THREAD", pick([2**8, 2**21]))  # many groups, or one

    def recorded(self, group, inputs):
        mask = draw(self, group, inputs)
        for position, row in zip(group.positions.tolist(), () if mask is None else mask, strict=False):
            assert torch.equal(masks.setdefault((len(row), position), row), row)  # in the backward pass too
        return mask

    def projection(rows, columns):
        shapes = (rows, columns), (rows,), (2, columns), (rows, 2)
        return Projection(*((torch.randn(experts, *shape) / 4).requires_grad_() for shape in shapes))

    def linear(of, expert, position, row):
        weight, bias, a, b = (stack[expert] for stack in of)
        return weight @ row + bias + b @ (a @ (row * masks.get((len(row), position), 1)))

    monkeypatch.setattr(mlp.Dropout, "mask", recorded)
    torch.manual_seed(seed)
    up, down, ids = projection(2 * inner, hidden), projection(hidden, inner), torch.rand(count, experts).topk(2)[1]
    tokens, scales = torch.randn(count, hidden, requires_grad=True), torch.rand(count, 2, requires_grad=True)
    ours = run_experts(tokens, ids, scales, up, swiglu, down, Options(dropout=dropout))
    rows = [
        linear(down, expert, position, swiglu(linear(up, expert, position, tokens[position // 2])[None])[0])
        for position, expert in enumerate(ids.flatten())
    ]
    theirs = (torch.stack(rows).view(count, 2, hidden) * scales[..., None]).sum(1)
    leaves, grad = [tokens, scales, *up, *down], torch.randn(count, hidden)
    results = [(each, *torch.autograd.grad(each, leaves, grad)) for each in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

    of_down = torch.stack([row for (width, _), row in masks.items() if width == inner])
    assert (of_down == 0).float().mean() == pytest.approx(dropout[1], abs=0.05)
    assert of_down.mean() == pytest.approx(float(dropout[1] < 1), abs=0.1)


def usual_recipe(folder, dropout=0.05):
    model = load(folder)
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False))


def only_on_experts(folder, dropout):
    model = load(folder)
    torch.manual_seed(0)
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return get_peft_model(model, LoraConfig(**targets, lora_dropout=dropout, init_lora_weights=False))


def gradients(folder, dropout, checkpointing=None, policy="recompute", seed=0):
    launched()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_KT_ACTIVATION_POLICY", json.dumps({"cpu": policy}))
        accelerator, model = make_accelerator(), only_on_experts(folder, dropout)
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
        model, optimizer = accelerator.prepare(model, make_optimizer(model))
    torch.manual_seed(seed)
    return train_prepared(accelerator, model, optimizer, range(1)).grads


@pytest.mark.parametrize("size", [1, 2])
def test_masks_repeat_under_gradient_checkpointing(ranks, tmp_path, size):
    def run(*args, **kwargs):
        return ranks(size).run(gradients, folder, *args, **kwargs)[0]

    folder = save_checkpoint(tmp_path)
    expected = run(0.3)
    for is_reentrant, policy in (False, "recompute"), (False, "retain"), (True, "retain"):
        torch.testing.assert_close(run(0.3, {"use_reentrant": is_reentrant}, policy), expected, rtol=0, atol=0)
    for other in run(0.3, seed=1), run(0):
        assert not any(torch.allclose(other[name], expected[name]) for name in expected)


def train_and_resume(folder, output):
    def prepared():
        launched()
        accelerator, model = make_accelerator(), usual_recipe(folder)
        return accelerator, *accelerator.prepare(model, make_optimizer(model))

    train_prepared(*(job := prepared()), range(1))
    job[0].save_state(output / "state")
    expected = train_prepared(*job, range(1, 3))
    job[1].save_pretrained(output / "adapter")
    assert job[1].peft_config["default"].lora_dropout == 0.05
    (job := prepared())[0].load_state(output / "state")
    assert train_prepared(*job, range(1, 3)).losses == expected.losses
    with torch.no_grad():
        return job[1].eval()(input_ids=batch(0)).logits


def logits_with_adapter(folder, adapter):
    """With KT off, so PEFT refuses what it would without the fork."""
    assert plugin_in_force() is None
    with torch.no_grad():
        return PeftModel.from_pretrained(load(folder), adapter)(input_ids=batch(0)).logits


@pytest.mark.parametrize("size", [1, 2])
def test_the_usual_recipe_resumes_exactly_and_loads_in_stock_peft(ranks, tmp_path, size):
    logits = ranks(size).run(train_and_resume, folder := save_checkpoint(tmp_path), tmp_path)[0]
    torch.testing.assert_close(logits_with_adapter(folder, tmp_path / "adapter"), logits, rtol=1e-4, atol=1e-4)
    assert any(export(tmp_path / "state", tmp_path / "merged", "--base", folder).glob("*.safetensors"))


def test_it_is_never_skipped_in_silence(tmp_path):
    folder = save_checkpoint(tmp_path)
    model = load(folder)  # before KT is on, so the engine never gets it
    launched()
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_dropout=0.05))
    with pytest.raises(RuntimeError, match="only the expert engine can apply"):
        model.train()(input_ids=batch(0))


def test_with_kt_off_peft_still_refuses_it(tmp_path, monkeypatch):
    launched()
    monkeypatch.setenv("ACCELERATE_USE_KT", "false")
    with pytest.raises(ValueError, match="lora_dropout != 0"):
        usual_recipe(save_checkpoint(tmp_path))
