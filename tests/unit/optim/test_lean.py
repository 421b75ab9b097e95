"""`kt_expert_optimizer: lean` follows AdamW, at six bytes a weight."""

import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accelerate_kt import describe
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.weights.lazy import lazy_part
from helpers.checkpoints import FULL, SHARDED
from helpers.loading import launched, load, save_checkpoint
from helpers.models import build
from helpers.optimizers import assert_same_updates
from helpers.ranks import heard
from helpers.trainer import fit
from helpers.training import batch, make_accelerator, make_optimizer, train_plain, train_prepared, whole


def lean(setting="lean"):
    launched()
    os.environ["ACCELERATE_KT_EXPERT_OPTIMIZER"] = setting


def model_of(checkpoint):
    return build("module_list", dtype=torch.bfloat16).float() if checkpoint is None else load(checkpoint)


def experts_of(model):
    return [p for name, p in model.named_parameters() if ".experts." in name and not name.endswith("bias")]


def grouped_optimizer(model):
    """Two groups that differ in every setting, and a schedule."""
    first = [p for name, p in model.named_parameters() if "layers.0." in name]
    second = [p for name, p in model.named_parameters() if "layers.0." not in name]
    groups = [{"params": first, "lr": 2e-2, "betas": (0.5, 0.9), "weight_decay": 3.0}, {"params": second}]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return optimizer, scheduler


def scheduled(train, scheduler, steps):
    for step in steps:
        record = train(step)
        scheduler.step()
    return record


def job(checkpoint, setting="lean", save=None, resume=None, **options):
    lean(setting)
    accelerator, model = make_accelerator(**options), model_of(checkpoint)
    optimizer, scheduler = grouped_optimizer(model)
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(scheduler)

    def train(step):
        return train_prepared(accelerator, model, optimizer, [step])

    accelerator.load_state(resume) if resume else scheduled(train, scheduler, [0])
    if save:
        accelerator.save_state(save)
    assert describe(model).expert_optimizer == setting
    return scheduled(train, scheduler, [1, 2]).weights


def plain(checkpoint):
    optimizer, scheduler = grouped_optimizer(model := model_of(checkpoint))
    start = {name: value.clone() for name, value in model.state_dict().items()}
    for step in range(3):
        model(input_ids=batch(step), labels=batch(step))["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    return start, model.state_dict()


@pytest.mark.parametrize(
    ("kind", "size", "other_size", "fsdp"),
    [("qwen", 1, 2, FULL), ("gpt_oss", 2, 1, FULL), ("qwen", 3, 2, SHARDED), ("module_list", 2, 1, SHARDED)],
)
def test_follows_adamw_and_resumes_anywhere(ranks, tmp_path, kind, size, other_size, fsdp):
    checkpoint = None if kind == "module_list" else save_checkpoint(tmp_path, kind, experts=4)
    (start, expected), options = plain(checkpoint), {"fsdp": fsdp, "gradient_accumulation_steps": 2}
    weights = ranks(size).run(job, checkpoint, save=tmp_path / "state", **options)[0]
    assert_same_updates(weights, start, expected, 0.15)
    resumed = ranks(size).run(job, checkpoint, resume=tmp_path / "state", **options)[0]
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
    moved = ranks(other_size).run(job, checkpoint, resume=tmp_path / "state", **options)[0]
    assert_same_updates(moved, start, weights, 0.05)


@pytest.mark.parametrize(("saving", "loading", "size"), [("exact", "lean", 2), ("lean", "exact", 1)])
def test_a_checkpoint_resumes_under_the_other_setting(ranks, tmp_path, saving, loading, size):
    start, expected = plain(checkpoint := save_checkpoint(tmp_path))
    ranks(size).run(job, checkpoint, saving, save=tmp_path / "state")
    assert_same_updates(ranks(size).run(job, checkpoint, loading, resume=tmp_path / "state")[0], start, expected, 0.15)


class LargestFloat(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        floats = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.dtype == torch.float32]
        floats = [t for t in floats if not t.is_meta and lazy_part(t) is None]
        self.values = max([self.values, *(local(t).untyped_storage().nbytes() // 4 for t in floats)])
        return result


def bytes_and_largest_float(checkpoint):
    lean()
    with LargestFloat() as largest:
        accelerator, model = make_accelerator(), load(checkpoint)
        model, optimizer = accelerator.prepare(model, make_optimizer(model))
    addresses = []
    torch.set_num_threads(1)  # each of which upcasts a piece of a gradient to sum it
    for step in range(2):
        with largest:
            accelerator.backward(model(input_ids=batch(step)[:1], labels=batch(step)[:1]).loss)
        addresses.append([local(p.grad).data_ptr() for p in experts_of(model)])
    assert addresses[0] == addresses[1]  # accumulating copies nothing
    with largest:
        accelerator.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    held = [local(t) for p in experts_of(model) for t in (p, p.grad, *optimizer.state[p].values())]
    stacks = [local(p).numel() for p in experts_of(model)]
    return sum(t.nbytes for t in held) / sum(stacks), largest.values / min(stacks)


@pytest.mark.parametrize("size", [1, 2])
def test_six_bytes_a_weight_and_no_fp32_stack(ranks, tmp_path, size):
    for each, largest in ranks(size).run(bytes_and_largest_float, save_checkpoint(tmp_path, experts=160)):
        assert each < 6.02 and largest < 1


def accumulated(checkpoint, setting):
    """Return what 15 small gradients add to a large one, and the norm of the sum."""
    lean(setting)
    accelerator, model = make_accelerator(), load(checkpoint)
    model, _ = accelerator.prepare(model, make_optimizer(model))
    calls, sums = [], []
    experts_of(model)[0].register_post_accumulate_grad_hook(calls.append)
    for scale in [1, *[2**-10] * 15]:
        accelerator.backward(model(input_ids=batch(0), labels=batch(0)).loss * scale)
        sums.append(torch.cat([whole(p.grad).float().flatten() for p in experts_of(model)]))
    assert len(calls) == 16
    first, *_, total = sums
    exact = torch.cat([whole(p.grad).double().flatten() for p in model.parameters()]).norm().item()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item() == pytest.approx(exact, rel=1e-6)
    clipped = torch.cat([whole(p.grad).double().flatten() for p in model.parameters()]).norm().item()
    assert clipped == pytest.approx(0.1, rel=1e-4)
    return ((total - first) @ first / first.square().sum()).item()


@pytest.mark.parametrize("size", [1, 2])
def test_sixteen_micro_batches_lose_nothing_and_clip_exactly(ranks, tmp_path, size):
    assert ranks(size).run(accumulated, save_checkpoint(tmp_path), "lean")[0] == pytest.approx(15 * 2**-10, rel=0.03)


def fit_lean(*args, **kwargs):
    lean()
    return fit(*args, **kwargs)


@pytest.mark.parametrize("size", [1, 2])
def test_trl_trains_resumes_and_saves(ranks, tmp_path, size):
    options = {"checkpoint": (checkpoint := save_checkpoint(tmp_path))}
    expected = ranks(1).run(fit, tmp_path / "stock", options, kt=False, trl=True)[0][1]
    weights = ranks(size).run(fit_lean, tmp_path / "first", options, trl=True)[0][1]
    assert_same_updates(weights, load(checkpoint).state_dict(), expected, 0.15)
    resumed = ranks(size).run(fit_lean, tmp_path / "again", options, tmp_path / "first" / "checkpoint-1", trl=True)
    torch.testing.assert_close(resumed[0][1], weights, rtol=0, atol=0)
    saved = load(tmp_path / "first" / "final").state_dict()
    torch.testing.assert_close(saved, weights, rtol=0, atol=0, check_dtype=False)


def prepare_with(name, **options):
    lean()
    model = build("qwen")
    with pytest.raises(ValueError, match="`kt_expert_optimizer` is lean"):
        make_accelerator().prepare(model, getattr(torch.optim, name)(model.parameters(), **options))


@pytest.mark.parametrize(
    ("name", "options", "size"), [("SGD", {}, 2), ("Adam", {}, 1), ("AdamW", {"amsgrad": True}, 1)]
)
def test_other_optimizers_are_refused(ranks, name, options, size):
    ranks(size).run(prepare_with, name, **options)


def test_an_optimizer_that_prepare_never_saw_is_covered():
    lean()
    model = make_accelerator().prepare(build("qwen"))
    train_plain(model, 1, optimizer := make_optimizer(model))
    assert all("block_scales" in optimizer.state[p] for p in experts_of(model))
    with pytest.raises(ValueError, match="`kt_expert_optimizer` is lean"):
        train_plain(model, 1, torch.optim.SGD(model.parameters()))


def test_with_lora_it_says_that_it_does_nothing():
    lean()
    with heard() as said:
        model = make_accelerator().prepare(build("qwen", "lora"))
    assert any("no expert trains in full" in line for line in said)
    assert all(p.dtype == torch.float32 for p in model.parameters())
