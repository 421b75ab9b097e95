"""The split between the host and a second device: torch's `lazy` device everywhere, and a GPU where there is one."""

import pytest
import torch
import torch._lazy
from torch import nn
from transformers import Trainer, TrainingArguments

from helpers.commands import ROOT, launch
from helpers.models import build
from helpers.training import (
    assert_matches,
    make_accelerator,
    make_optimizer,
    relative_error,
    train_plain,
    train_prepared,
)


def assert_placed(model, device):
    for name, parameter in model.named_parameters():
        assert parameter.device.type == ("cpu" if ".experts." in name else device), name


@pytest.mark.parametrize(
    ("kind", "mode"), [("qwen", "lora"), ("stacked", "full"), ("stacked", "frozen"), ("listed", "lora")]
)
def test_trains_with_the_rest_on_another_device(device, kind, mode):
    accelerator = make_accelerator(cpu=False)
    model = accelerator.prepare(build(kind, mode))  # before the optimizer: `lazy` replaces parameters as it moves them
    assert_placed(model, device)
    assert not torch.autograd.is_multithreading_enabled()
    optimizer = accelerator.prepare(make_optimizer(model))
    if device == "lazy":
        optimizer.optimizer.register_step_post_hook(lambda *_: torch._lazy.mark_step())
    assert_matches([train_prepared(accelerator, model, optimizer)], train_plain(build(kind, mode)), tolerance=1e-4)


def test_later_moves_change_the_type_but_not_the_device(device):
    model = make_accelerator(cpu=False).prepare(build("qwen", "lora")).to(device, torch.float16)
    assert_placed(model, device)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}


def test_experts_come_back_from_the_device(device):
    assert_placed(make_accelerator(cpu=False).prepare(build("qwen", "lora").to(device)), device)


def test_trainer_never_moves_the_experts(device, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_KT", "true")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    assert_placed(Trainer(build("qwen", "lora"), TrainingArguments(tmp_path)).model, device)


def wrapped_by_kt_kernel():
    model = nn.Sequential(nn.Linear(2, 2), nn.ModuleDict({"experts": nn.Linear(2, 2).requires_grad_(False)}))
    model[1]._is_kt_moe_wrapper, model[1]._experts_attr = True, "experts"
    return model


@pytest.mark.parametrize("skip", [True, False])
def test_skip_device_placement_concerns_wrapped_models(device, monkeypatch, skip):
    monkeypatch.setenv("ACCELERATE_KT_SKIP_DEVICE_PLACEMENT", str(skip))
    model = make_accelerator(cpu=False).prepare_model(wrapped_by_kt_kernel(), device_placement=True)
    assert model[0].weight.device.type == ("cpu" if skip else device)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_on_a_gpu(precision):
    accelerator, model = make_accelerator(cpu=False, mixed_precision=precision), build("qwen", "lora", experts=2)
    if accelerator.scaler is not None:
        accelerator.scaler._init_scale = 256.0  # low enough that no step is skipped
    record = train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))
    expected = train_plain(build("qwen", "lora", experts=2))
    torch.testing.assert_close(record.norms, expected.norms, rtol=0.1, atol=0)
    assert relative_error(record.weights, expected.weights) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_one_nccl_rank_beside_the_gloo_mesh(tmp_path, state_dict_type):
    flags = (
        "--use_kt",
        "--use_fsdp",
        "--fsdp_version",
        2,
        "--fsdp_state_dict_type",
        state_dict_type,
        "--num_processes",
        1,
    )
    launch(tmp_path, *flags, "-m", "helpers.job", "lora", PYTHONPATH=ROOT / "tests", CUDA_VISIBLE_DEVICES=0)
    record, facts = torch.load(tmp_path / "rank0.pt", weights_only=False)
    assert (facts["is_fsdp2"], facts["expert_layers"]) == (True, 2)
    assert_matches([record], train_plain(build("granite", "lora")), tolerance=1e-4)
