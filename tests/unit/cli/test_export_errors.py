"""Whatever is not understood is an error that names it, and leaves nothing behind."""

import os
import resource
import shutil
import signal

import pytest
import torch

from accelerate_kt.cli.export.command import main
from accelerate_kt.cli.export.files import drafting
from helpers import formats
from helpers.exports import (
    edit_json,
    edit_tensors,
    everywhere,
    export,
    load,
    refusal,
    save_base,
    saved,
    with_adapter,
)

WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    base = save_base(folder / "base", "mixtral", shard="1GB")
    saved(with_adapter(load(base), **everywhere("mixtral")), folder / "adapter")
    return folder


@pytest.fixture
def adapter(original, tmp_path):
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "`use_dora`"),
        ({"lora_bias": True}, "`lora_bias`"),
        ({"from_a_later_peft": 2}, "`from_a_later_peft`"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"lora_alpha": None}, "`lora_alpha`"),
        ({"r": 6}, "call for"),
        ({"target_modules": ["q_proj"]}, "o_proj.lora_A.weight` from"),
        ({"target_modules": ["c_attn"], "target_parameters": None}, "c_attn"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ({"base_model_name_or_path": "/moved/away"}, "--base"),
        ({"base_model_name_or_path": None}, "--base"),
    ],
    ids=str,
)
def test_configurations(adapter, capsys, changes, cause):
    edit_json(adapter / "adapter_config.json", **changes)
    assert cause in refusal(capsys, adapter)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: {key: value for key, value in tensors.items() if "experts" not in key}, "not saved whole"),
        (
            lambda tensors: {key: value[:18] if "experts.lora_A" in key else value for key, value in tensors.items()},
            "18",
        ),
        (lambda tensors: tensors | {f"{QUERY}.lora_magnitude_vector": torch.ones(32)}, "lora_magnitude_vector"),
        (lambda tensors: tensors | {"base_model.model.score.weight": torch.ones(2, 32)}, "`score.weight`"),
        (lambda tensors: tensors | {"base_model.model.lm_head.weight": torch.ones(50, 32)}, "resized"),
        (lambda tensors: tensors | {f"{QUERY}.lora_B.weight": torch.full((32, 3), torch.nan)}, "NaN"),
        (lambda tensors: tensors | {"base_model.model.model.norm.weight": torch.full((32,), torch.inf)}, "infinite"),
    ],
)
def test_tensors(adapter, capsys, change, cause):
    edit_tensors(adapter / WEIGHTS, change)
    assert cause in refusal(capsys, adapter)


@pytest.mark.parametrize(
    "changes",
    [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"num_local_experts": 6}, {"hidden_size": 64}],
    ids=str,
)
def test_a_base_of_another_shape(adapter, capsys, tmp_path, changes):
    assert "--base" in refusal(capsys, adapter, "--base", save_base(tmp_path / "other", "mixtral", **changes))


def test_a_base_that_cannot_be_checked_gets_a_warning(adapter, tmp_path, announced):
    export(adapter, tmp_path / "merged", "--base", save_base(tmp_path / "other", "mixtral", seed=1))
    assert "cannot be checked" in announced()[0]


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "`bitsandbytes`"),
        (formats.SETTINGS["int4"], {"lm_head.weight_zero_point": torch.zeros(2)}, "weight_zero_point"),
        (formats.SETTINGS["fp8"], {"lm_head.weight": torch.zeros(40, 32).to(torch.float8_e4m3fn)}, "lm_head.weight"),
        (formats.SETTINGS["fp8"], {"lm_head.weight_scale_inv": torch.ones(5, 2)}, "lm_head.weight_scale_inv"),
    ],
)
def test_a_quantization_that_is_not_read(adapter, capsys, tmp_path, settings, tensors, cause):
    edit_json(tmp_path / "base" / "config.json", quantization_config=settings)
    edit_tensors(tmp_path / "base" / "model.safetensors", lambda stored: stored | tensors)
    message = refusal(capsys, adapter)
    assert cause in message and "unquantized model as --base" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_that_was_edited_on_windows(adapter, tmp_path, encoding):
    path = adapter / "adapter_config.json"
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    export(path, tmp_path / "merged")


def test_a_base_that_lacks_an_expert(adapter, capsys, tmp_path):
    edit_tensors(tmp_path / "base" / "model.safetensors", lambda t: {k: t[k] for k in t if ".experts.3." not in k})
    assert "experts" in refusal(capsys, adapter)


@pytest.mark.parametrize("name", [f"adapter/{WEIGHTS}", "adapter/adapter_config.json", "base/model.safetensors"])
def test_a_file_that_was_cut_short(adapter, capsys, tmp_path, name):
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 10)
    assert name in refusal(capsys, adapter)


def test_folders_without_weights(adapter, capsys, tmp_path):
    assert "does not exist" in refusal(capsys, tmp_path / "absent")
    (adapter / "kt_full_experts.index.json").touch()
    assert "kt_full_experts" in refusal(capsys, adapter)
    (tmp_path / "empty").mkdir()
    assert "no weights" in refusal(capsys, tmp_path / "empty")


def test_nothing_is_overwritten(adapter, capsys, tmp_path):
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for output in (adapter, tmp_path / "base", export(adapter, tmp_path / "new" / "merged")):
        assert main([str(adapter), str(output)]) == 1
        assert "already exists" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in before} == before


def test_a_write_that_fails_leaves_nothing(adapter, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        assert "too large" in refusal(capsys, adapter)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_job_that_is_ended_leaves_nothing(tmp_path):
    with pytest.raises(SystemExit), drafting(tmp_path / "output") as draft:
        (draft / "half").touch()
        signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.iterdir())


def test_two_exports_cannot_write_one_folder(tmp_path):
    with drafting(tmp_path / "out") as draft:
        (draft / "shard").touch()
        with pytest.raises(ValueError, match="Another export is writing"), drafting(tmp_path / "out"):
            pass
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "shard"]


def test_other_weights_than_may_be_meant_are_not_taken_silently(adapter, capsys, tmp_path, announced):
    shutil.copy(adapter / "adapter_model.safetensors", adapter / "ema.safetensors")
    assert "usual names" in refusal(capsys, adapter / "ema.safetensors")

    (adapter / "checkpoint-9").mkdir()
    (adapter / "checkpoint-9" / "trainer_state.json").touch()
    os.utime(adapter / "adapter_model.safetensors", (0, 0))
    export(adapter, tmp_path / "from-the-root")
    assert any("checkpoint-9 is newer" in line for line in announced())


def test_what_a_whole_model_lacks_is_named_and_the_bases_leftovers_stay_behind(tmp_path, announced):
    base = save_base(tmp_path / "whole-base", "qwen")
    model = saved(load(base), tmp_path / "model")
    edit_tensors(model / "model.safetensors", lambda old: {k: v for k, v in old.items() if k != "model.norm.weight"})
    (base / "adapter_config.json").write_text("{}")
    assert not (export(model, tmp_path / "filled", "--base", base) / "adapter_config.json").exists()
    assert any("model.norm.weight" in line and "taken from the base" in line for line in announced())
