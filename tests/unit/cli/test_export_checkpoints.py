"""Exporting what real training runs saved."""

import json

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

from helpers.exports import (
    STACKS,
    assert_same_logits,
    everywhere,
    export,
    load,
    refusal,
    save_base,
    saved,
    trained,
    with_adapter,
)
from helpers.training import batch, make_accelerator


def build(base, mode):
    """Its weights have moved already, so there is no need for steps."""
    torch.manual_seed(1)
    model = load(base)
    if mode == "lora":
        return with_adapter(model, "tuned", modules_to_save=["lm_head"], **everywhere("granite"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(mode == "full" or ".experts." not in name)
    return trained(model)


def save_state(base, mode, run, layout="FULL_STATE_DICT"):
    project = ProjectConfiguration(str(run), automatic_checkpoint_naming=True)
    accelerator = make_accelerator(fsdp={"state_dict_type": layout}, project_config=project)
    model = build(base, mode)
    accelerator.prepare(model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1))
    accelerator.save_state()


@pytest.mark.parametrize(
    ("kind", "mode", "size", "layout"),
    [
        ("granite", "lora", 1, "FULL_STATE_DICT"),
        ("granite", "lora", 2, "FULL_STATE_DICT"),
        ("granite", "lora", 2, "SHARDED_STATE_DICT"),
        ("granite", "frozen", 1, "FULL_STATE_DICT"),
        ("mixtral", "frozen", 2, "FULL_STATE_DICT"),
        ("qwen", "full", 2, "SHARDED_STATE_DICT"),
    ],
)
def test_save_state(tmp_path, capsys, ranks, kind, mode, size, layout):
    base, run = save_base(tmp_path / "base", kind), tmp_path / "run"
    ranks(size).run(save_state, base, mode, run, layout)
    assert_same_logits(load(export(run, tmp_path / "merged")), build(base, mode))
    if mode == "lora":
        adapter = export(run, tmp_path / "peft", "--to", "peft")
        assert_same_logits(PeftModel.from_pretrained(load(base), adapter), build(base, mode))
    else:
        assert "no adapter" in refusal(capsys, run, "--to", "peft")
    if mode != "full":
        assert "another base" in refusal(capsys, run, "--base", save_base(tmp_path / "other", kind, seed=2))


def fit(model, run, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_KT", "true")
    arguments = TrainingArguments(run, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True, disable_tqdm=True)
    Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in batch(0)]).train()
    return model.eval()


def test_trainers_latest_checkpoint_with_what_trained_beside_the_adapter(tmp_path, capsys, monkeypatch):
    model = with_adapter(load(save_base(tmp_path / "base", "qwen")), target_parameters=STACKS)
    model.base_model.model.model.norm.requires_grad_(True)
    fit(model, tmp_path / "run", monkeypatch)
    assert_same_logits(load(export(tmp_path / "run", tmp_path / "merged")), model)
    assert "`model.norm.weight`" in refusal(capsys, tmp_path / "run", "--to", "peft")
    with (tmp_path / "run" / "checkpoint-2" / "optimizer.pt").open("ab") as file:
        file.write(b"0")
    assert "optimizer.pt" in refusal(capsys, tmp_path / "run")


def test_qlora_merges_into_the_unquantized_base(tmp_path, monkeypatch):
    base = save_base(tmp_path / "base", "mixtral")
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    fit(with_adapter(model, target_modules=["q_proj"], target_parameters=STACKS), tmp_path / "run", monkeypatch)
    wanted = PeftModel.from_pretrained(load(base), tmp_path / "run" / "checkpoint-2")
    assert_same_logits(load(export(tmp_path / "run", tmp_path / "merged")), wanted)


def test_a_checkpoint_from_before_the_manifest_needs_its_configuration(tmp_path, capsys):
    base, folder = save_base(tmp_path / "base", "granite"), tmp_path / "checkpoint"
    model = build(base, "lora")
    folder.mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model_fsdp.bin")
    assert f'LoraConfig(...).save_pretrained("{folder}")' in refusal(capsys, folder)
    LoraConfig(r=3, lora_alpha=5, modules_to_save=["lm_head"], **everywhere("granite")).save_pretrained(folder)
    assert "--base" in refusal(capsys, folder)
    assert_same_logits(load(export(folder, tmp_path / "merged", "--base", base)), model)
    assert "differs from" in refusal(
        capsys, folder, "--to", "peft", "--base", save_base(tmp_path / "other", "granite", 2)
    )


def test_one_of_several_adapters(tmp_path, capsys):
    base = save_base(tmp_path / "base", "qwen")
    model = with_adapter(load(base), "first", target_modules=["q_proj"], modules_to_save=["lm_head"])
    model.add_adapter("second", LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    saved(model, tmp_path / "adapters")
    accelerator = make_accelerator()
    accelerator.prepare(model)
    accelerator.save_state(tmp_path / "state")
    model.set_adapter("second")
    for folder in (tmp_path / "adapters", tmp_path / "state"):
        assert "['first', 'second'] with --adapter" in refusal(capsys, folder)
        assert "no adapter `third`" in refusal(capsys, folder, "--adapter", "third")
        assert_same_logits(load(export(folder, tmp_path / f"merged-{folder.name}", "--adapter", "second")), model)
    output = export(tmp_path / "state", tmp_path / "peft", "--adapter", "first", "--to", "peft")
    assert json.loads((output / "adapter_config.json").read_text())["modules_to_save"] == ["lm_head"]
