"""A saved model holds every expert, and loads in stock Transformers and PEFT."""

import os
from datetime import timedelta
from functools import partial

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from accelerate_kt.checkpoints import whole_model
from accelerate_kt.fsdp2 import arrival
from helpers.models import build
from helpers.training import batch, prepared, train_plain, train_prepared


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
    elif how == "layer by layer":
        model.save_pretrained(folder)  # whose one file must not outlive the next call
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(whole_model, "PART_BYTES", 1)
            model.save_pretrained(save_directory=folder)
        assert len(list(folder.glob("*.safetensors"))) == min(accelerator.num_processes, 2)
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
        ("qwen", "full", "layer by layer"),
        ("granite", "full", "layer by layer"),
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
