"""Optimizers that cannot take sharded tensors train on several ranks as in one plain process, and resume."""

import pytest
import torch

from helpers.checkpoints import FULL, SHARDED
from helpers.loading import save_checkpoint
from helpers.models import build
from helpers.optimizers import assert_same_updates, check_loop, check_trainer, optimizer_for
from helpers.training import batch, make_accelerator, train_plain, train_prepared

EIGHT_BIT, ADAFACTOR = "bitsandbytes.optim:AdamW8bit", "transformers:Adafactor"


@pytest.mark.sampled
@pytest.mark.parametrize("fsdp", [FULL, SHARDED], ids=["full", "sharded"])
@pytest.mark.parametrize(("size", "other_size", "experts"), [(1, 2, 5), (2, 1, 4), (3, 2, 4), (2, 3, 5)])
@pytest.mark.parametrize("name", [EIGHT_BIT, "bitsandbytes.optim:PagedAdamW", ADAFACTOR, "torch.optim:Adagrad"])
def test_a_plain_loop_matches_and_resumes(ranks, tmp_path, name, size, other_size, experts, fsdp):
    """Of four experts, the third rank holds none."""
    check_loop(ranks, save_checkpoint(tmp_path, experts=experts), tmp_path / "state", name, size, other_size, fsdp)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (EIGHT_BIT, {"mode": "lora"}),
        (ADAFACTOR, {"kind": "gpt_oss"}),  # whose biases it factors across experts
        pytest.param("torch.optim:Adafactor", {}, marks=pytest.mark.slow),
        pytest.param("bitsandbytes.optim:AdEMAMix8bit", {}, marks=pytest.mark.slow),
    ],
)
def test_expert_parameters_that_are_stepped_whole(ranks, tmp_path, name, options):
    checkpoint = save_checkpoint(tmp_path, options.get("kind", "qwen"))
    check_loop(ranks, checkpoint, tmp_path / "state", name, 2, 1, **options)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("optim", ["paged_adamw_8bit", "adafactor", "adagrad"])
def test_trainer_matches_and_resumes(ranks, tmp_path, optim, size):
    check_trainer(ranks, save_checkpoint(tmp_path), tmp_path, optim, size)


def train_module_list():
    accelerator, model = make_accelerator(), build("module_list")
    return train_prepared(accelerator, *accelerator.prepare(model, optimizer_for(model, ADAFACTOR))).weights


def test_module_list_experts(ranks):
    model, start = build("module_list"), build("module_list").state_dict()
    expected = train_plain(model, optimizer=optimizer_for(model, ADAFACTOR)).weights
    assert_same_updates(ranks(2).run(train_module_list)[0], start, expected)


def step_with_a_closure(is_prepared):
    model, steps = build("qwen"), []
    optimizer = optimizer_for(model, ADAFACTOR)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    if is_prepared:
        model, optimizer = (accelerator := make_accelerator()).prepare(model, optimizer)

    def closure():
        (loss := model(input_ids=batch(0), labels=batch(0)).loss).backward()
        return loss

    with torch.enable_grad():
        optimizer.step(torch.enable_grad()(closure))
    assert steps == [1]
    return accelerator.get_state_dict(model) if is_prepared else model.state_dict()


def test_a_closure_and_hooks_run_once(ranks):
    expected = step_with_a_closure(False)
    assert_same_updates(ranks(2).run(step_with_a_closure, True)[0], build("qwen").state_dict(), expected)


def prepare_with_state():
    model = build("qwen")
    train_plain(model, 1, optimizer := optimizer_for(model, ADAFACTOR))
    with pytest.raises(ValueError, match="has state from before `prepare`"):
        make_accelerator().prepare(model, optimizer)


def test_state_from_before_prepare_is_refused(ranks):
    ranks(2).run(prepare_with_state)
