"""A checkpoint holds every weight that the base model cannot give back, and no frozen expert that it can."""

import copy
import json
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from accelerate_kt import describe
from accelerate_kt.checkpoint import base_model, pretrained
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.weights.storage import local_weights
from helpers.checkpoints import FULL, SHARDED, start
from helpers.loading import for_mode, launched, load, load_and_prepare, plain_model, save_checkpoint
from helpers.models import transformers_config
from helpers.trainer import ROWS, make_trainer
from helpers.training import batch, train_prepared

# The family, how its checkpoint is quantized, and `kt_expert_weight_format`. All are loaded in fp32.
FORMATS = {
    "bf16": ("qwen", None, None),
    "int8": ("qwen", None, "int8"),
    "int4": ("qwen", None, "int4"),
    "fp8": ("qwen", "fp8", None),
    "packed int4": ("qwen", "int4", None),
    "mxfp4": ("gpt_oss", "mxfp4", None),
}


def is_expert(name):
    return ".experts." in name and "lora_" not in name


def stored_keys(folder):
    if (folder / "pytorch_model_fsdp_0").exists():
        metadata = dcp.FileSystemReader(folder / "pytorch_model_fsdp_0").read_metadata()
        return {key.removeprefix("model.") for key in metadata.state_dict_metadata}
    if (folder / "pytorch_model_fsdp.bin").exists():
        return set(torch.load(folder / "pytorch_model_fsdp.bin"))
    return set(load_file(folder / "trained_weights.safetensors"))


def holding(model):
    summary = describe(model)
    return summary.host_bytes, summary.weight_format


def call_everything(base, folder, kind, weight_format, mode):
    accelerator, model, optimizer = load_and_prepare(base, kind, mode, weight_format, fsdp=FULL)
    before, ids = holding(model), batch(0)[:2]
    calls = {
        "train": lambda: train_prepared(accelerator, model, optimizer, range(1)),
        "save_state": lambda: accelerator.save_state(folder / "state"),
        "load_state": lambda: accelerator.load_state(folder / "state"),
        "evaluate": torch.no_grad()(lambda: model.eval()(input_ids=ids)),
        "generate": lambda: model.generate(input_ids=ids, min_new_tokens=2, max_new_tokens=2),
        "save_pretrained": lambda: model.save_pretrained(folder / "model"),
        "save_model": lambda: accelerator.save_model(model, folder / "weights"),
        "load a whole model": lambda: accelerator.load_state(with_whole_weights(accelerator, folder)),
        "save_state again": lambda: accelerator.save_state(folder / "again"),
    }
    for name, call in calls.items():
        if name == "save_state again" and accelerator.is_fsdp2:
            accelerator.state.fsdp_plugin.set_state_dict_type("SHARDED_STATE_DICT")
        call()
        assert holding(model) == before, name
    return before


def with_whole_weights(accelerator, folder):
    """As upstream writes a checkpoint: every expert, and no manifest."""
    if accelerator.is_main_process:
        os.link(folder / "state" / "optimizer.bin", folder / "weights" / "optimizer.bin")
    accelerator.wait_for_everyone()
    return folder / "weights"


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "frozen") for name in FORMATS), ("bf16", "lora"), ("int4", "lora")]
)
def test_no_call_changes_the_bytes_held_and_only_frozen_experts_are_left_out(ranks, tmp_path, name, mode, size):
    kind, method, weight_format = FORMATS[name]
    base = save_checkpoint(tmp_path, kind, method, experts=3)
    plain = for_mode(plain_model(base, weight_format), kind, mode).state_dict()
    (_, held), *_ = ranks(size).run(call_everything, base, tmp_path, kind, weight_format, mode)
    assert held == name.removeprefix("packed ")
    for folder in (tmp_path / "state", tmp_path / "again"):
        assert stored_keys(folder) == {key for key in plain if not is_expert(key)}
        (described,) = json.loads((folder / "kt_checkpoint.json").read_text())["models"]
        assert set(described["left_out"]) == set(filter(is_expert, plain))
    if mode == "frozen":
        saved = load(tmp_path / "model").state_dict()
        for key in filter(is_expert, plain):
            torch.testing.assert_close(saved[key], plain[key], rtol=0, atol=0)


def resume_with_int4_experts(base, folder, **arguments):
    launched("int4")
    options = {"use_cpu": True, "save_steps": 1, "max_steps": 2, "disable_tqdm": True} | arguments
    for resume in (None, str(folder / "checkpoint-1")):
        model = for_mode(load(base), "qwen", "frozen")
        trainer = Trainer(model, TrainingArguments(folder, **options), train_dataset=Dataset.from_list(ROWS))
        before = holding(model)
        trainer.train(resume)
        trainer.evaluate(trainer.train_dataset)
        assert holding(model) == before and before[1] == "int4"


@pytest.mark.parametrize("save_only_model", [False, True])
def test_trainer_saves_a_whole_model_and_resumes_without_dequantizing(ranks, tmp_path, save_only_model):
    base = save_checkpoint(tmp_path)
    ranks(1).run(resume_with_int4_experts, base, tmp_path / "run", save_only_model=save_only_model)
    saved, plain = load(tmp_path / "run" / "checkpoint-2").state_dict(), plain_model(base, "int4").state_dict()
    assert all(torch.equal(saved[key], plain[key]) for key in filter(is_expert, plain))


def test_one_process_dequantizes_a_layer_at_a_time_and_writes_one_file(tmp_path, monkeypatch):
    _, model, _ = load_and_prepare(save_checkpoint(tmp_path), "qwen", "frozen", "int4")
    layers, dequantize = [], pretrained._dequantized

    def counting(part):
        layers.append({key.split(".")[2] for key in part if is_expert(key)})
        return dequantize(part)

    monkeypatch.setattr(pretrained, "PART_BYTES", 1)
    monkeypatch.setattr(pretrained, "_dequantized", counting)
    model.save_pretrained(tmp_path / "model")
    assert layers == [{"0"}, {"1"}]
    assert sorted(os.listdir(tmp_path / "model")) == ["config.json", "generation_config.json", "model.safetensors"]
    torch.testing.assert_close(load(tmp_path / "model").state_dict(), dict(model.state_dict()), rtol=0, atol=0)


@pytest.fixture(scope="module")
def large_base(tmp_path_factory):
    """With 4 MB in a stack of experts, for which memory is allocated in another way. A digest samples 0.1% of it."""
    config, folder = transformers_config("qwen", 8), tmp_path_factory.mktemp("large")
    config.hidden_size, config.moe_intermediate_size, config.initializer_range = 256, 512, 0.02
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def in_bf16(folder):
    return load(folder, dtype=torch.bfloat16)


def last_experts(model):
    return next(p for name, p in reversed(list(model.named_parameters())) if is_expert(name) and "down" in name)


@torch.no_grad()
def edit(weight, how):
    """One value, on the last rank alone."""
    if int(os.environ.get("RANK", 0)) + 1 < int(os.environ.get("WORLD_SIZE", 1)):
        return
    if how == "data":
        local(weight.data)[1, 0, 1] = 3
    elif how == "in place":
        local(weight)[1, 0, 1] = 3
    elif how == "numpy":
        local(weight.detach()).view(torch.int16).numpy()[1, 0, 1] += 1
    else:
        weight.data = weight.data.clone().index_put_(tuple(torch.tensor([1, 0, 1])), torch.tensor(3).bfloat16())


def edit_and_resume(base, folder, how, fsdp):
    def job():
        return load_and_prepare(base, "qwen", "frozen", loader=in_bf16, fsdp=fsdp)

    accelerator, model, _ = job()
    accelerator.save_state(folder / "before")
    edit(last_experts(model), how)
    edited = local(last_experts(model).detach()).clone()
    accelerator.save_state(folder / "0")
    with pytest.raises(ValueError, match="has changed since `prepare`"):
        accelerator.load_state(folder / "before")
    for number in (0, 1):  # a resumed job must store it again
        accelerator, model, _ = job()
        accelerator.load_state(folder / str(number))
        assert torch.equal(local(last_experts(model).detach()), edited)
        accelerator.save_state(folder / str(number + 1))


@pytest.mark.parametrize(
    ("how", "size", "fsdp"),
    [*((how, 1, None) for how in ("data", "in place", "numpy", "replaced")), ("data", 2, FULL), ("numpy", 2, SHARDED)],
    ids=str,
)
def test_an_edit_of_one_frozen_value_is_stored(ranks, large_base, tmp_path, how, size, fsdp):
    ranks(size).run(edit_and_resume, large_base, tmp_path, how, fsdp)
    assert set(filter(is_expert, stored_keys(tmp_path / "2"))) == {"model.layers.1.mlp.experts.down_proj"}


def test_an_array_that_is_written_to_after_a_save_is_seen(large_base, tmp_path):
    accelerator, model, _ = load_and_prepare(large_base, "qwen", "frozen", loader=in_bf16)
    array = last_experts(model).detach().view(torch.int16).numpy()
    for number in range(2):
        accelerator.save_state(tmp_path / str(number))
        assert len(list(filter(is_expert, stored_keys(tmp_path / str(number))))) == number
        array[1, 0, 1] += 1


def test_a_copy_of_an_edited_model_is_stored_too(tmp_path):
    accelerator, model, _ = start({"kind": "qwen", "mode": "frozen"})
    edit(last_experts(model), "data")
    accelerator.prepare(copy.deepcopy(model))
    accelerator.save_state(tmp_path)
    assert len(list(filter(is_expert, load_file(tmp_path / "trained_weights_1.safetensors")))) == 1


def train_a_little_and_freeze(folder, is_resuming):
    accelerator, model, optimizer = start({"kind": "qwen", "mode": "full"})
    if is_resuming:
        accelerator.load_state(folder)
    else:
        optimizer.param_groups[0]["lr"] = 1e-7
        train_prepared(accelerator, model, optimizer, range(1))
        model.requires_grad_(False)
        accelerator.save_state(folder)
    return accelerator.get_state_dict(model)


@pytest.mark.parametrize("size", [1, 2])
def test_a_step_too_small_for_bf16_is_stored(ranks, tmp_path, size):
    saved, loaded = (ranks(size).run(train_a_little_and_freeze, tmp_path, resumes)[0] for resumes in (False, True))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def fit_an_adapter(folder, resume):
    trainer = make_trainer(folder, {"kind": "qwen", "mode": "lora"})
    step = trainer.training_step

    def editing(*args, **kwargs):
        if trainer.state.global_step == 0:
            for weight in (last_experts(trainer.model), trainer.model.get_base_model().model.norm.weight):
                local(weight.data).view(-1)[1] += 1e-5
        return step(*args, **kwargs)

    trainer.training_step = editing
    trainer.train(resume)
    return trainer.accelerator.get_state_dict(trainer.model)


@pytest.mark.parametrize("size", [1, 2])
def test_trainer_stores_what_changed_under_an_adapter(ranks, tmp_path, size):
    expected = ranks(size).run(fit_an_adapter, tmp_path / "whole", None)[0]
    resumed = ranks(size).run(fit_an_adapter, tmp_path / "resumed", tmp_path / "whole" / "checkpoint-1")[0]
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    frozen = {key for key in stored_keys(tmp_path / "resumed" / "checkpoint-3") if "lora_" not in key}
    assert {key.rpartition(".")[2] for key in frozen} == {"down_proj", "weight"} and len(frozen) == 2


def experts_read_by_saves(base, folder, weight_format, dtype):
    accelerator, model, optimizer = load_and_prepare(
        base, "qwen", "lora", weight_format, lambda f: load(f, dtype=dtype)
    )
    read, checksum = [], base_model._checksum
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base_model, "_checksum", lambda *args: read.append(1) or checksum(*args))
        counts = []
        for exposes in (False, True, False):
            accelerator.backward(model(input_ids=batch(0), labels=batch(0)).loss)
            optimizer.step()
            if exposes:
                weights = local_weights(last_experts(model))
                (weights.values if weight_format else weights).data_ptr()
                del weights
            accelerator.save_state(folder)
            accelerator.load_state(folder)
            counts.append(len(read))
    return counts


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("weight_format", "dtype"), [(None, torch.bfloat16), (None, torch.float32), ("int8", torch.float32)]
)
def test_saving_reads_a_frozen_expert_only_if_it_could_have_changed(
    ranks, large_base, tmp_path, weight_format, dtype, size
):
    assert ranks(size).run(experts_read_by_saves, large_base, tmp_path, weight_format, dtype) == [[0, 1, 1]] * size
    assert not any(map(is_expert, stored_keys(tmp_path)))


def fine_tune_and_save(base, folder):
    job = accelerator, model, _ = load_and_prepare(base, "granite", "full", loader=in_bf16)
    weights = train_prepared(*job, range(1)).weights
    model.save_pretrained(folder / "exact")
    rounded = {name: value.bfloat16() for name, value in weights.items()}
    if accelerator.is_main_process:
        model.save_pretrained(folder / "rounded", state_dict=rounded)
    return weights


@pytest.mark.parametrize("size", [1, 2])
def test_the_config_of_a_fully_tuned_bf16_model_gives_its_weights_type(ranks, tmp_path, size):
    weights = ranks(size).run(fine_tune_and_save, save_checkpoint(tmp_path, "granite"), tmp_path)[0]
    for name, dtype in (("exact", torch.float32), ("rounded", torch.bfloat16)):
        assert {value.dtype for value in load_file(tmp_path / name / "model.safetensors").values()} == {dtype}
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict()
        torch.testing.assert_close(loaded, {key: value.to(dtype) for key, value in weights.items()}, rtol=0, atol=0)
