"""`Trainer` and `SFTTrainer` train, save and resume as one plain process does."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from helpers.models import build
from helpers.trainer import fit, make_trainer
from helpers.training import train_plain


def check_against_plain_pytorch(folder, options, result):
    steps, *_ = result
    model = build(**options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0)
    expected = train_plain(model, optimizer=optimizer)
    torch.testing.assert_close([step["loss"] for step in steps], expected.losses, rtol=1e-3, atol=0)
    torch.testing.assert_close([step["grad_norm"] for step in steps], expected.norms, rtol=1e-3, atol=0)
    if options["mode"] == "lora":
        saved = PeftModel.from_pretrained(build(options["kind"]), folder / "final")
    else:
        saved = AutoModelForCausalLM.from_pretrained(folder / "final")
    torch.testing.assert_close(saved.state_dict(), expected.weights, rtol=1e-4, atol=2e-5)
    return expected


@pytest.mark.sampled
@pytest.mark.parametrize("trl", [False, True], ids=["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("kind", ["qwen", "granite"])
def test_matches_plain_pytorch_and_saves(ranks, tmp_path, kind, mode, size, trl):
    options = {"kind": kind, "mode": mode}
    result = ranks(size).run(fit, tmp_path, options, trl=trl)[0]
    assert result[-1] == 2
    check_against_plain_pytorch(tmp_path, options, result)


@pytest.mark.parametrize("size", [1, 2])
def test_evaluation_before_training(ranks, tmp_path, size):
    options = {"kind": "granite", "mode": "lora"}
    result = ranks(size).run(fit, tmp_path, options, evaluate_first=True)[0]
    assert result[2] == pytest.approx(check_against_plain_pytorch(tmp_path, options, result).losses[0], rel=1e-5)


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_save_model_writes_a_sharded_model_with_kt_off(ranks, tmp_path, mode):
    options = {"kind": "dense", "mode": mode}
    check_against_plain_pytorch(tmp_path, options, ranks(2).run(fit, tmp_path, options, kt=False)[0])


@pytest.mark.sampled
@pytest.mark.parametrize(("size", "state_dict_type"), [(1, ""), (2, "SHARDED_STATE_DICT"), (2, "FULL_STATE_DICT")])
@pytest.mark.parametrize(
    ("options", "kt"),
    [
        ({"kind": "qwen", "mode": "lora"}, True),
        ({"kind": "qwen", "mode": "full"}, True),
        ({"kind": "granite", "mode": "full", "dtype": torch.bfloat16}, True),
        ({"kind": "dense", "mode": "lora"}, False),
    ],
    ids=str,
)
def test_resume_is_exact(ranks, tmp_path, options, kt, size, state_dict_type):
    arguments = {"state_dict_type": state_dict_type, "kt": kt, "bf16": "dtype" in options}
    expected = ranks(size).run(fit, tmp_path / "whole", options, **arguments)[0][1]
    checkpoint = str(tmp_path / "whole" / "checkpoint-1")
    resumed = ranks(size).run(fit, tmp_path / "resumed", options, checkpoint, **arguments)[0][1]
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def train_and_resume(ranks, folder, options, **arguments):
    result = ranks(2).run(fit, folder, options, kt=False, **arguments)[0]
    checkpoint = str(folder / "checkpoint-1")
    resumed = ranks(2).run(fit, folder / "resumed", options, checkpoint, kt=False, **arguments)[0]
    torch.testing.assert_close(resumed[1], result[1], rtol=0, atol=0)
    return result


def whole_parameters(folder, options, **arguments):
    trainer = make_trainer(folder, options, kt=False, max_steps=1, **arguments)
    trainer.train()
    return [name for name, parameter in trainer.model.named_parameters() if not hasattr(parameter, "device_mesh")]


@pytest.mark.parametrize(
    ("mode", "trl", "state_dict_type"), [("full", False, "SHARDED_STATE_DICT"), ("lora", True, "FULL_STATE_DICT")]
)
def test_ignored_modules(ranks, tmp_path, mode, trl, state_dict_type):
    options = {"kind": "dense", "mode": mode}
    arguments = {"fsdp": {"FSDP_IGNORED_MODULES": r".*\.q_proj"}, "trl": trl, "state_dict_type": state_dict_type}
    check_against_plain_pytorch(tmp_path, options, train_and_resume(ranks, tmp_path, options, **arguments))
    expected = [name for name, _ in build(**options).named_parameters() if ".q_proj." in name]
    assert ranks(2).run(whole_parameters, tmp_path / "again", options, **arguments)[0] == expected


@pytest.mark.parametrize("has_plugin", ["true", "false"])
def test_a_model_that_transformers_sharded(ranks, tmp_path, has_plugin):
    options = {"kind": "dense", "mode": "full"}
    build(**options).save_pretrained(tmp_path / "base")
    variables = {"ACCELERATE_USE_FSDP": has_plugin}
    sharded = {"sharded_from": tmp_path / "base"}
    result = ranks(2).run(fit, tmp_path, sharded, kt=False, fsdp=variables, save_strategy="no")[0]  # as Trainer demands
    check_against_plain_pytorch(tmp_path, options, result)


def test_data_parallel_is_refused(tmp_path):
    trainer = make_trainer(tmp_path, {"kind": "qwen"})
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match="--num_processes 2"):
        trainer.train()


def test_a_checkpoint_whose_experts_do_not_load_is_refused(ranks, tmp_path):
    options = {"kind": "qwen"}
    ranks(1).run(fit, tmp_path, options, kt=False)
    with pytest.raises(ValueError, match="experts were not loaded"):
        ranks(1).run(fit, tmp_path, options, str(tmp_path / "checkpoint-1"))
