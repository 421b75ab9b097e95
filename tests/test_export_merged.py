"""A merged model has the base's names, and in stock Transformers the logits of the model that trained."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from helpers import exports, formats
from helpers.exports import (
    ROUTERS,
    STACKS,
    assert_same_logits,
    edit_json,
    everywhere,
    export,
    load,
    save_base,
    saved,
    tensors_of,
    trained,
    with_adapter,
)
from helpers.tokenizer import tiny_tokenizer


def outline(folder):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors_of(folder).items()}


@pytest.mark.parametrize("seed", range(8))
def test_any_lora_merges(tmp_path, seed):
    kind, chance = list(ROUTERS)[seed % 4], random.Random(seed)
    base = save_base(tmp_path / "base", kind)
    settings = everywhere(kind)
    if seed >= 4:
        settings = {name: chance.sample(targets, chance.randint(1, len(targets))) for name, targets in settings.items()}
    names = ["q_proj", "gate_up_proj", "down_proj", r"layers\.1\..*"]
    settings |= {f"{what}_pattern": {chance.choice(names): chance.randint(1, 7)} for what in ("rank", "alpha")}
    settings |= {"use_rslora": chance.random() < 0.5, "bias": chance.choice(["none", "all"])}
    model = with_adapter(load(base), modules_to_save=chance.choice([None, ["input_layernorm"]]), **settings)
    merged = export(saved(model, tmp_path / "adapter"), tmp_path / "merged")
    assert outline(merged) == outline(base)
    assert_same_logits(load(merged), model)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
    ids=str,
)
def test_tied_embeddings_part_only_if_they_differ(tmp_path, settings, stays_tied):
    model = with_adapter(load(save_base(tmp_path / "base", "granite")), target_parameters=STACKS, **settings)
    merged = export(saved(model, tmp_path / "adapter"), tmp_path / "merged")
    assert_same_logits(load(merged), model)
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" not in outline(merged)) == stays_tied


@pytest.mark.parametrize("is_remote_code", [False, True])
def test_lora_on_listed_experts_merges(tmp_path, is_remote_code):
    base = save_base(tmp_path / "base", "qwen")
    model = with_adapter(exports.with_listed_experts(load(base)), target_modules=["gate_proj", "down_proj", "v_proj"])
    adapter = saved(model, tmp_path / "adapter")
    if is_remote_code:
        edit_json(base / "config.json", model_type="remote_moe", auto_map={"AutoConfig": "remote.Config"})
        (base / "remote.py").write_text("raise SystemExit('This must not run.')")
    merged = export(adapter, tmp_path / "merged")
    assert (merged / "remote.py").exists() == is_remote_code
    edit_json(merged / "config.json", model_type="qwen2_moe", auto_map={})
    assert_same_logits(load(merged), model)


@pytest.mark.parametrize("kind", ROUTERS)
@pytest.mark.parametrize("is_original_format", [True, False])
def test_a_fully_trained_model_gets_the_bases_names(tmp_path, kind, is_original_format):
    base = save_base(tmp_path / "base", kind)
    model = trained(load(base))
    model.save_pretrained(tmp_path / "trained", save_original_format=is_original_format, max_shard_size="400KB")
    merged = export(tmp_path / "trained", tmp_path / "merged", "--base", base)
    assert outline(merged) == outline(base)
    assert_same_logits(load(merged), model)


@pytest.mark.parametrize(("method", "kind"), [("fp8", "qwen"), ("int4", "mixtral"), ("mxfp4", "gpt_oss")])
def test_a_quantised_base_merges_to_bf16(tmp_path, method, kind):
    plain, base = (save_base(tmp_path / name, kind, dtype=torch.bfloat16, shard="1GB") for name in ("plain", "base"))
    stored, values = tensors_of(plain), {}
    for name in [name for name in stored if ".experts." in name and "bias" not in name]:
        parts, values[name] = formats.quantised(method, name, stored.pop(name))
        stored |= parts
    save_file(stored, base / "model.safetensors")
    edit_json(base / "config.json", quantization_config=formats.SETTINGS[method])
    exports.edit_tensors(plain / "model.safetensors", lambda tensors: tensors | values)
    model = with_adapter(load(plain), **everywhere(kind))
    merged = export(saved(model, tmp_path / "adapter"), tmp_path / "merged", "--base", base)
    assert outline(merged) == outline(plain)
    wanted = model.merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(load(merged, "auto").state_dict(), wanted, atol=1e-6, rtol=2**-7)


def test_shards_are_no_larger_than_the_bases_and_what_the_model_does_not_load_is_kept(tmp_path):
    base = save_base(tmp_path / "base", "qwen")
    adapter = saved(with_adapter(load(base), target_parameters=STACKS), tmp_path / "adapter")
    exports.edit_tensors(min(base.glob("*.safetensors")), lambda tensors: tensors | {"mtp.weight": torch.ones(2)})
    merged = export(adapter, tmp_path / "merged")
    sizes = [max(file.stat().st_size for file in folder.glob("*.safetensors")) for folder in (base, merged)]
    assert sizes[1] < 1.1 * sizes[0]
    assert tensors_of(merged)["mtp.weight"].tolist() == [1, 1]


def test_the_tokenizer_comes_from_the_checkpoint_or_else_the_base(tmp_path):
    base, tokenizer = save_base(tmp_path / "base", "granite"), tiny_tokenizer()
    tokenizer.save_pretrained(base)
    adapter = saved(with_adapter(load(base), target_parameters=STACKS), tmp_path / "adapter")
    assert (export(adapter, tmp_path / "first") / "chat_template.jinja").read_text() == tokenizer.chat_template
    tokenizer.chat_template = "trained"
    tokenizer.save_pretrained(adapter)
    assert (export(adapter, tmp_path / "second") / "chat_template.jinja").read_text() == "trained"
