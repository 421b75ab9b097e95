"""A saved model holds every expert, and loads in stock Transformers and PEFT."""

import json
import os
import shutil
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from accelerate_kt.checkpoint import pretrained, state_dict
from accelerate_kt.watchdog import store_barrier
from helpers.models import build
from helpers.training import batch, prepared, train_plain, train_prepared


def train_and_save(folder, options, how):
    accelerator, model, optimizer = prepared(options)
    train_prepared(accelerator, model, optimizer)
    model = accelerator.unwrap_model(model)
    if how == "with a gathered state":
        whole = accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            model.save_pretrained(folder, state_dict=whole)
    elif how == "with its own state":
        model.save_pretrained(folder, state_dict=model.state_dict())
    elif how == "layer by layer":
        model.save_pretrained(folder)  # whose one file must not outlive the next call
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pretrained, "PART_BYTES", 1)
            model.save_pretrained(save_directory=folder)
        assert len(list(folder.glob("*.safetensors"))) == min(accelerator.num_processes, 2)
    elif how == "merged":
        model.merge_and_unload().save_pretrained(folder)
    else:
        model.save_pretrained(folder)


def logits(model):
    return model.eval()(input_ids=batch(0), labels=batch(0))["logits"]


@pytest.mark.sampled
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
        ("module_list", "lora", "plainly"),
        ("module_list", "lora", "with its own state"),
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


@contextmanager
def layer_by_layer():
    """Fails if rank 0 is given the experts of two layers at once."""

    def gathered(model, entries):
        assert len({name.partition(".experts.")[0] for name in entries if ".experts." in name}) == 1
        return state_dict.gathered(model, entries)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrained, "PART_BYTES", 1)
        patch.setattr(pretrained, "gathered", gathered)
        yield patch


def save_model_in_each_layout(folder, options):
    accelerator, model, _ = prepared(options)
    with layer_by_layer():
        for safe in (True, False):
            accelerator.save_model(model, folder / f"shards-{safe}", "4KB", safe)
            accelerator.save_model(model, folder / f"single-{safe}", "4KB", safe)  # whose files must go
            accelerator.save_model(model, folder / f"single-{safe}", safe_serialization=safe)


@pytest.mark.parametrize("options", [{"kind": "granite", "mode": "full"}, {"kind": "qwen", "mode": "lora"}], ids=str)
def test_save_model_gathers_a_layer_at_a_time_and_writes_upstreams_files(ranks, tmp_path, options):
    ranks(2).run(save_model_in_each_layout, tmp_path, options)
    model = build(**options)
    for safe, name, load in [(True, "model.safetensors", load_file), (False, "pytorch_model.bin", torch.load)]:
        expected = model.state_dict()
        if safe and model.config.tie_word_embeddings:
            del expected["lm_head.weight"]
        assert os.listdir(tmp_path / f"single-{safe}") == [name]
        torch.testing.assert_close(load(tmp_path / f"single-{safe}" / name), dict(expected), rtol=0, atol=0)
        shards = tmp_path / f"shards-{safe}"
        places = json.loads((shards / f"{name}.index.json").read_text())["weight_map"]
        assert len(os.listdir(shards)) == len(set(places.values())) + 1 > 3
        saved = {key: load(shards / shard)[key] for key, shard in places.items()}
        torch.testing.assert_close(saved, dict(expected), rtol=0, atol=0)


class FakeHub:
    """Keeps each commit in a folder."""

    def __init__(self, root):
        self.root = root

    def create_repo(self, repo_id, **_):
        return SimpleNamespace(repo_id=f"me/{repo_id}")

    def create_commit(self, repo_id, operations, commit_message, **_):
        (commit := self.root / repo_id / commit_message).mkdir(parents=True)
        for operation in operations:
            shutil.copy(operation.path_or_fileobj, commit / operation.path_in_repo)


def save_a_variant_then_push(folder):
    _, model, _ = prepared({"kind": "qwen", "mode": "full"})
    with layer_by_layer() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("transformers.utils.hub._hf_api", FakeHub(folder / "hub"))
        patch.setattr(ModelCard, "load", lambda *_, **__: ModelCard("---\nlicense: mit\n---\n"))
        model.save_pretrained(folder / "tuned", variant="v2")
        model.save_pretrained(folder / "tuned", push_to_hub=True, commit_message="first")


def test_a_variant_and_a_push_gather_a_layer_at_a_time(ranks, tmp_path):
    ranks(2).run(save_a_variant_then_push, tmp_path)
    commit = tmp_path / "hub" / "me" / "tuned" / "first"
    assert set(os.listdir(commit)) == {"README.md", "config.json", "generation_config.json", "model.safetensors"}
    (tmp_path / "tuned" / "model.safetensors").unlink()
    for folder, variant in [(commit, None), (tmp_path / "tuned", "v2")]:
        loaded = AutoModelForCausalLM.from_pretrained(folder, variant=variant)
        torch.testing.assert_close(loaded.state_dict(), build("qwen", mode="full").state_dict(), rtol=0, atol=0)


def save_on_rank_0_alone(folder):
    accelerator, model, _ = prepared({"kind": "qwen"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store_barrier, "TIMEOUT", timedelta(seconds=0.3))
        for save in (model.save_pretrained, accelerator.save_state, partial(accelerator.save_model, model)):
            if accelerator.is_main_process:
                with pytest.raises(RuntimeError, match="make the call on all of them"):
                    save(folder)
            accelerator.wait_for_everyone()
    assert not os.listdir(folder)
    return len(accelerator.get_state_dict(model))


def test_saving_on_rank_0_alone_fails_instead_of_hanging_and_loses_nothing(ranks, tmp_path):
    assert ranks(2).run(save_on_rank_0_alone, tmp_path) == [len(build("qwen").state_dict()), 0]
