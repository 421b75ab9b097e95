"""Bases that differ from the trained model, that come from the Hub, or that hold many tensors."""

import fnmatch
import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from accelerate_kt.checkpoint import storage
from accelerate_kt.loading import files, hub
from helpers.exports import (
    IDS,
    STACKS,
    assert_same_logits,
    edit_json,
    edit_tensors,
    export,
    load,
    refusal,
    save_base,
    saved,
    tensors_of,
    trained,
    with_adapter,
)
from helpers.models import VOCAB
from helpers.tokenizer import tiny_tokenizer
from helpers.training import make_accelerator

LORA = {"target_modules": ["q_proj"], "target_parameters": STACKS}
INDEX = "model.safetensors.index.json"


def save_as(how, model, folder):
    if how != "state":
        return saved(model, folder)
    accelerator = make_accelerator()
    accelerator.prepare(model)
    return accelerator.save_state(folder)


@pytest.mark.parametrize(
    ("auto", "labels", "task", "how"),
    [
        (AutoModelForSequenceClassification, 1, "SEQ_CLS", "adapter"),
        (AutoModelForSequenceClassification, 1, "SEQ_CLS", "state"),
        (AutoModelForSequenceClassification, 3, None, "model"),
        (AutoModelForSequenceClassification, 2, None, "state"),
        (AutoModelForTokenClassification, 5, "TOKEN_CLS", "adapter"),
    ],
)
def test_a_classifier_on_a_language_model(ranks, tmp_path, auto, labels, task, how):
    base = save_base(tmp_path / "base", "qwen", pad_token_id=None if how == "adapter" else 0)
    model = auto.from_pretrained(base, num_labels=labels, pad_token_id=tiny_tokenizer().pad_token_id)
    model = with_adapter(model, task_type=task, **LORA) if task else trained(model)
    (source,) = ranks(1).run(save_as, how, model, tmp_path / "source")
    tiny_tokenizer().save_pretrained(source)
    merged, report = auto.from_pretrained(export(source, tmp_path / "merged", "--base", base), output_loading_info=True)
    assert not any(report.values()) and merged.config.architectures == [type(merged).__name__]
    assert_same_logits(merged, model)
    if task:
        plain = auto.from_pretrained(base, num_labels=labels, pad_token_id=merged.config.pad_token_id)
        assert_same_logits(PeftModel.from_pretrained(plain, export(source, tmp_path / "peft", "--to", "peft")), model)


def resized(base, size):
    model = load(base)
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


@pytest.mark.parametrize(
    ("kind", "size", "settings", "how"),
    [
        ("qwen", VOCAB + 3, LORA, "adapter"),
        ("granite", VOCAB + 3, LORA, "state"),
        ("qwen", VOCAB + 3, {"target_modules": ["embed_tokens", "lm_head"]}, "adapter"),
        ("granite", VOCAB + 3, LORA | {"modules_to_save": ["embed_tokens", "lm_head"]}, "adapter"),
        ("qwen", VOCAB - 2, None, "model"),
    ],
)
def test_a_resized_vocabulary(ranks, tmp_path, kind, size, settings, how):
    base = save_base(tmp_path / "base", kind)
    model = with_adapter(resized(base, size), **settings) if settings else trained(resized(base, size))
    (source,) = ranks(1).run(save_as, how, model, tmp_path / "source")
    merged = load(export(source, tmp_path / "merged", "--base", base))
    assert merged.config.vocab_size == size > IDS.max()
    assert_same_logits(merged, model)
    if settings:
        adapter = export(source, tmp_path / "peft", "--to", "peft")
        assert_same_logits(PeftModel.from_pretrained(resized(base, size), adapter), model)


def test_new_rows_that_were_not_saved_are_not_made_up(tmp_path, capsys):
    source = saved(with_adapter(resized(save_base(tmp_path / "base", "qwen"), VOCAB + 3), **LORA), tmp_path / "source")
    edit_tensors(source / "adapter_model.safetensors", lambda old: {k: old[k] for k in old if "lm_head" not in k})
    assert "but lacks `lm_head.weight`" in refusal(capsys, source)


@pytest.fixture
def model(tmp_path):
    model = with_adapter(load(save_base(tmp_path / "base", "qwen")), **LORA)
    saved(model, tmp_path / "adapter")
    return model


def rename_shards(base, rename):
    places = json.loads((base / INDEX).read_text())["weight_map"]
    for shard in set(places.values()):
        (base / shard).rename(base / rename(shard))
    edit_json(base / INDEX, weight_map={key: rename(shard) for key, shard in places.items()})


def test_a_hub_base_is_downloaded_by_its_index(tmp_path, model, monkeypatch):
    remote, snapshot, revisions = tmp_path / "base", tmp_path / "snapshots" / ("a" * 40), []
    rename_shards(remote, lambda shard: shard.replace("model", "part[1]"))
    (remote / "consolidated.safetensors").touch()
    snapshot.mkdir(parents=True)

    def download(name, revision, allow_patterns, **_):
        revisions.append(revision)
        for file in remote.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert_same_logits(load(export(tmp_path / "adapter", tmp_path / "merged", "--base", "someone/moe")), model)
    assert revisions == [None, snapshot.name] and not (snapshot / "consolidated.safetensors").exists()


def test_an_index_names_nothing_outside(tmp_path, capsys, model):
    rename_shards(tmp_path / "base", lambda shard: f"../{shard}")
    assert "outside its folder" in refusal(capsys, tmp_path / "adapter")


def test_links_are_followed_into_the_hubs_cache_and_no_further(tmp_path, capsys, model):
    (blobs := tmp_path / "blobs").mkdir()
    for number, file in enumerate(list((tmp_path / "base").iterdir())):
        file.symlink_to(file.rename(blobs / f"{number:040x}"))
    assert_same_logits(load(export(tmp_path / "adapter", tmp_path / "merged")), model)
    (tmp_path / "private.txt").touch()
    (tmp_path / "base" / "notes.txt").symlink_to(tmp_path / "private.txt")
    assert "outside the model's folder" in refusal(capsys, tmp_path / "adapter")


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls


def test_a_files_header_is_read_once_however_many_tensors_it_has(tmp_path, monkeypatch):
    base = save_base(tmp_path / "base", "qwen", shard="1GB")
    state = trained(load(base)).state_dict()
    torch.distributed.checkpoint.save({"model": state}, checkpoint_id=tmp_path / "state" / "pytorch_model_fsdp_0")
    monkeypatch.setattr(files, "_MAPPED_BYTES", 1)  # as for large tensors
    headers, metadata = (
        counting(monkeypatch, files, "safe_open"),
        counting(monkeypatch, storage, "_MetadataUnpickler"),
    )
    merged = export(tmp_path / "state", tmp_path / "merged", "--base", base)
    assert (len(headers), len(metadata)) == (1, 1) and len(tensors_of(merged)) > 100
    torch.testing.assert_close(load(merged).state_dict(), state, rtol=0, atol=0)
