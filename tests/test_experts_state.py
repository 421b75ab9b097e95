"""What is saved holds every expert, resumes exactly, and loads in stock Transformers and PEFT."""

import os
from datetime import timedelta
from functools import partial

import pytest
import torch
from accelerate.utils import merge_fsdp_weights
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from accelerate_kt.fsdp2 import arrival
from helpers.models import build
from helpers.training import batch, prepared, train_plain, train_prepared

FULL, SHARDED = {"state_dict_type": "FULL_STATE_DICT"}, {"state_dict_type": "SHARDED_STATE_DICT"}


def save_then_go_on(folder, options, fsdp):
    accelerator, model, optimizer = prepared(options, fsdp=fsdp)
    train_prepared(accelerator, model, optimizer, range(1))
    accelerator.save_state(folder)
    return train_prepared(accelerator, model, optimizer, range(1, 3))


def resume(folder, options, fsdp):
    accelerator, model, optimizer = prepared(options, fsdp=fsdp)
    train_prepared(accelerator, model, optimizer, range(7, 9))  # weights and state that the load must replace
    accelerator.load_state(folder)
    return train_prepared(accelerator, model, optimizer, range(1, 3))


@pytest.mark.parametrize(("size", "fsdp"), [(1, None), (2, FULL), (2, SHARDED), (3, FULL), (3, SHARDED)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"kind": "granite", "mode": "lora", "experts": 5},
        {"kind": "gpt_oss", "mode": "full", "experts": 2},
        {"kind": "listed", "mode": "full", "experts": 7, "reachable": 5},  # two never get optimizer state
        {"kind": "listed", "mode": "lora", "experts": 3},
    ],
    ids=str,
)
def test_resume_is_exact(ranks, tmp_path, options, size, fsdp):
    expected = ranks(size).run(save_then_go_on, tmp_path, options, fsdp)[0]
    resumed = ranks(size).run(resume, tmp_path, options, fsdp)[0]
    assert resumed.losses == expected.losses
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)


@pytest.mark.parametrize("fsdp", [FULL, SHARDED], ids=str)
@pytest.mark.parametrize("kind", ["qwen", "listed"])
def test_checkpoint_has_stock_names_and_fits_other_rank_counts(ranks, tmp_path, kind, fsdp):
    options = {"kind": kind, "experts": 5}
    expected = ranks(2).run(save_then_go_on, tmp_path, options, fsdp)[0]
    torch.testing.assert_close(ranks(3).run(resume, tmp_path, options, fsdp)[0].weights, expected.weights)

    if fsdp is SHARDED:
        merge_fsdp_weights(tmp_path / "pytorch_model_fsdp_0", tmp_path, safe_serialization=False)
    saved = torch.load(tmp_path / ("pytorch_model.bin" if fsdp is SHARDED else "pytorch_model_fsdp.bin"))
    torch.testing.assert_close(saved, dict(train_plain(build(**options), steps=1).weights), rtol=1e-4, atol=2e-5)


def load_error(folder, options, fsdp):
    accelerator, model, _ = prepared(options, fsdp=fsdp)
    before = {name: value.clone() for name, value in accelerator.get_state_dict(model).items()}
    with pytest.raises(Exception) as caught:
        accelerator.load_state(folder)
    torch.testing.assert_close(accelerator.get_state_dict(model), before, rtol=0, atol=0)
    return str(caught.value)


@pytest.mark.parametrize("fsdp", [FULL, SHARDED], ids=str)
def test_wrong_checkpoint_is_an_error_on_every_rank(ranks, tmp_path, fsdp):
    for message in ranks(2).run(load_error, tmp_path, {"kind": "stacked"}, fsdp):
        assert "pytorch_model_fsdp" in message
    ranks(2).run(save_then_go_on, tmp_path, {"kind": "stacked", "experts": 5}, fsdp)
    for message in ranks(2).run(load_error, tmp_path, {"kind": "stacked", "experts": 4}, fsdp):
        assert "is (5, 16), not (4, 16)" in message


def train_and_save(folder, options, how):
    accelerator, model, optimizer = prepared(options)
    train_prepared(accelerator, model, optimizer)
    model = accelerator.unwrap_model(model)
    if how == "with a gathered state":
        state = accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            model.save_pretrained(folder, state_dict=state)
    elif how == "with its own state":
        model.save_pretrained(folder, state_dict=model.state_dict())
    elif how == "merged":
        model.merge_and_unload().save_pretrained(folder)
    else:
        model.save_pretrained(folder)


def logits(model):
    return model.eval()(input_ids=batch(0), labels=batch(0))["logits"]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("kind", "mode", "how"),
    [
        ("qwen", "full", "plainly"),
        ("granite", "full", "plainly"),
        ("gpt_oss", "full", "with its own state"),
        ("granite", "full", "with a gathered state"),
        ("qwen", "lora", "plainly"),
        ("listed", "lora", "plainly"),
        ("listed", "lora", "with its own state"),
        ("gpt_oss", "lora", "with a gathered state"),
        ("granite", "lora", "merged"),
        ("gpt_oss", "lora", "merged"),
    ],
)
def test_save_pretrained_loads_in_stock_code(ranks, tmp_path, kind, mode, how, size):
    options = {"kind": kind, "mode": mode, "experts": 5}
    ranks(size).run(train_and_save, tmp_path, options, how)
    if mode == "lora" and how != "merged":
        assert any(".experts." in name for name in load_file(tmp_path / "adapter_model.safetensors"))
        loaded = PeftModel.from_pretrained(build(kind, experts=5), tmp_path)
    else:
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    train_plain(expected := build(**options))
    torch.testing.assert_close(logits(loaded), logits(expected), rtol=1e-4, atol=1e-4)


def save_on_rank_0_alone(folder):
    accelerator, model, _ = prepared({"kind": "qwen"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrival, "TIMEOUT", timedelta(seconds=0.3))
        for save in (model.save_pretrained, accelerator.save_state, partial(accelerator.save_model, model)):
            if accelerator.is_main_process:
                with pytest.raises(RuntimeError, match="make the call on all of them"):
                    save(folder)
            accelerator.wait_for_everyone()
    assert not os.listdir(folder)
    return len(accelerator.get_state_dict(model))


def test_saving_on_rank_0_alone_fails_instead_of_hanging_and_loses_nothing(ranks, tmp_path):
    assert ranks(2).run(save_on_rank_0_alone, tmp_path) == [len(build("qwen").state_dict()), 0]
