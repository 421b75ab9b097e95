"""Optimizers and loss scaling, with parameters on the host beside a GPU."""

import gc
import json
import os

import pytest
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

from helpers import jobs
from helpers.chosen import CHOSEN, train_masked
from helpers.jobs import Job
from helpers.loading import for_mode, load, save_checkpoint
from helpers.optimizers import assert_same_updates, optimizer_for
from helpers.training import train_prepared


def train_with_overflows(base, is_fused, clips):
    """An infinite gradient in the second step, in the last expert alone, and in the fourth, in the dense part alone."""
    accelerator = Accelerator(mixed_precision="fp16")
    accelerator.scaler._init_scale = 1024.0
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-2, fused=is_fused)
    model, optimizer = accelerator.prepare(model, optimizer)
    ids, scales, start = torch.tensor(jobs.PROMPT, device="cuda"), [], jobs.trainable_weights(model)
    for step in range(5):
        accelerator.backward(model(input_ids=ids, labels=ids).loss)
        spoiled = {1: "model.layers.0.mlp.experts.down_proj", 3: "model.norm.weight"}.get(step)
        if spoiled and accelerator.is_last_process:
            grad = model.get_parameter(spoiled).grad
            (grad.to_local() if accelerator.is_fsdp2 else grad)[-1] = torch.inf
        if clips:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scales.append(accelerator.scaler.get_scale())
    return scales, {name: weight - start[name] for name, weight in jobs.trainable_weights(model).items()}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("is_fused", "clips"), [(False, True), (True, True), (True, False)])
def test_fp16_matches_with_steps_that_overflow(ranks, stock, tmp_path, size, is_fused, clips):
    base = jobs.write_checkpoint(tmp_path, Job("loop", precision="fp16"))
    scales, updates = stock(train_with_overflows, base, is_fused, clips)
    assert scales == [1024, 512, 512, 256, 256]
    for actual_scales, actual in ranks(size).run(train_with_overflows, base, is_fused, clips):
        assert actual_scales == scales
        jobs.assert_close_by_name(actual, updates, jobs.TOLERANCES["fp16"], "update")


def step_with_earlier_state(base, name):
    accelerator, model = Accelerator(), AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if name == "Adagrad":
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
        states = [
            {"step": torch.tensor(3.0), "exp_avg": torch.zeros(p.shape), "exp_avg_sq": torch.full(p.shape, 0.01)}
            for p in model.parameters()
        ]
        optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(enumerate(states))})
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model, optimizer = accelerator.prepare(model, optimizer)
    peak, start = torch.cuda.max_memory_allocated() - before, jobs.trainable_weights(model)
    ids = torch.tensor(jobs.PROMPT, device="cuda")
    accelerator.backward(model(input_ids=ids, labels=ids).loss)
    optimizer.step()
    return peak, {name: weight - start[name] for name, weight in jobs.trainable_weights(model).items()}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ["Adagrad", "AdamW"])
def test_state_from_before_prepare_stays_on_the_host(ranks, stock, tmp_path, size, name):
    base = jobs.write_checkpoint(tmp_path, Job("loop"), experts=64)
    one_stack = 64 * jobs.WIDTH * jobs.INNER * 4
    stock_peak, updates = stock(step_with_earlier_state, base, name)
    for peak, actual in ranks(size).run(step_with_earlier_state, base, name):
        assert peak < one_stack < stock_peak
        jobs.assert_close_by_name(actual, updates, 5e-3, "update")


def train_experts(checkpoint, mode, optimizer, settings):
    os.environ.update({f"ACCELERATE_KT_{name.upper()}": value for name, value in settings.items()})
    accelerator, model = Accelerator(gradient_accumulation_steps=2), for_mode(load(checkpoint), "qwen", mode)
    model, optimizer = accelerator.prepare(model, optimizer_for(model, optimizer))
    return train_prepared(accelerator, model, optimizer).weights


@pytest.mark.parametrize(
    ("size", "mode", "optimizer", "settings"),
    [
        (1, "full", "torch.optim:AdamW", {"expert_optimizer": "lean", "expert_device": "gpu"}),
        (
            2,
            "full",
            "torch.optim:AdamW",
            {"expert_optimizer": "lean", "expert_device": "auto", "stream_threshold": "6"},
        ),
        (2, "full", "transformers:Adafactor", {}),
        (2, "full", "torch.optim:AdamW", {"trainable_experts": json.dumps(CHOSEN), "expert_device": "gpu"}),
        (1, "full", "torch.optim:AdamW", {"trainable_experts": json.dumps(CHOSEN)}),
        (1, "lora", "torch.optim:AdamW", {"trainable_experts": json.dumps(CHOSEN), "expert_device": "gpu"}),
    ],
)
def test_ways_to_save_the_optimizers_memory(ranks, tmp_path, size, mode, optimizer, settings):
    model = for_mode(load(checkpoint := save_checkpoint(tmp_path)), "qwen", mode)
    start = {name: value.clone() for name, value in model.state_dict().items()}
    chosen = CHOSEN if "trainable_experts" in settings else dict.fromkeys(range(2), range(5))
    expected = train_masked(model, chosen, optimizer_for(model, optimizer)).weights
    weights = ranks(size).run(train_experts, checkpoint, mode, optimizer, settings)[0]
    assert_same_updates(weights, start, expected, 0.15 if "expert_optimizer" in settings else 0.02)
