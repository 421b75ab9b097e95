"""A merged model has the base's names, and in stock Transformers the logits of the model that trained."""

import json
import os
import random
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tqdm import tqdm

from accelerate_kt.cli.export.command import main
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
from helpers.families import FAMILIES, tiny_model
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


def test_a_bar_counts_the_bytes_that_are_merged(tmp_path, capsys):
    model = with_adapter(load(save_base(tmp_path / "base", "qwen")), target_parameters=STACKS)
    merged = export(saved(model, tmp_path / "adapter"), tmp_path / "merged")
    size = tqdm.format_sizeof(sum(tensor.nbytes for tensor in tensors_of(merged).values()))
    assert re.search(rf"Merging: 100%.*\| {size}/{size} ", capsys.readouterr().err)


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
def test_lora_on_module_list_experts_merges(tmp_path, is_remote_code):
    base = save_base(tmp_path / "base", "qwen")
    model = with_adapter(
        exports.with_module_list_experts(load(base)), target_modules=["gate_proj", "down_proj", "v_proj"]
    )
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
def test_a_quantized_base_merges_to_bf16(tmp_path, method, kind):
    plain, base = (save_base(tmp_path / name, kind, dtype=torch.bfloat16, shard="1GB") for name in ("plain", "base"))
    stored, values = tensors_of(plain), {}
    for name in [name for name in stored if ".experts." in name and "bias" not in name]:
        parts, values[name] = formats.quantized(method, name, stored.pop(name))
        stored |= parts
    save_file(stored, base / "model.safetensors")
    edit_json(base / "config.json", quantization_config=formats.SETTINGS[method])
    exports.edit_tensors(plain / "model.safetensors", lambda tensors: tensors | values)
    model = with_adapter(load(plain), **everywhere(kind))
    merged = export(saved(model, tmp_path / "adapter"), tmp_path / "merged", "--base", base)
    assert outline(merged) == outline(plain)
    wanted = model.merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(load(merged, "auto").state_dict(), wanted, atol=1e-6, rtol=2**-7)


def test_settings_that_training_changed_are_kept(tmp_path):
    base = save_base(tmp_path / "base", "qwen")
    settings = {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}, "num_experts_per_tok": 5}
    model = trained(transformers.AutoModelForCausalLM.from_pretrained(base, use_cache=False, **settings))
    merged = load(export(saved(model, tmp_path / "trained"), tmp_path / "merged", "--base", base))
    assert_same_logits(merged, model)
    assert merged.config.use_cache


def test_shards_are_no_larger_than_the_bases_and_what_the_model_does_not_load_is_kept(tmp_path):
    base = save_base(tmp_path / "base", "qwen")
    adapter = saved(with_adapter(load(base), target_parameters=STACKS), tmp_path / "adapter")
    exports.edit_tensors(min(base.glob("*.safetensors")), lambda tensors: tensors | {"mtp.weight": torch.ones(2)})
    merged = export(adapter, tmp_path / "merged")
    sizes = [max(file.stat().st_size for file in folder.glob("*.safetensors")) for folder in (base, merged)]
    assert len({file.stat().st_mode for file in merged.iterdir()}) == 1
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


# Their conversions transpose, interleave, split or regroup, or their configuration is not plain JSON.
ODD = ["deepseek_v2", "ernie4_5_vl_moe", "granitemoehybrid", "inkling"]


@pytest.mark.parametrize("family", FAMILIES if os.environ.get("ALL_FAMILIES") else ODD)
def test_families(tmp_path, family):
    model, base = tiny_model(family), tmp_path / "base"
    model.save_pretrained(base)
    model_class, model = type(model), trained(type(model).from_pretrained(base))
    (tmp_path / "state").mkdir()
    torch.save(model.state_dict(), tmp_path / "state" / "pytorch_model_fsdp.bin")
    full = export(tmp_path / "state", tmp_path / "full", "--base", base)
    assert outline(full) == outline(base)
    torch.testing.assert_close(model_class.from_pretrained(full).state_dict(), model.state_dict(), atol=0, rtol=0)

    stacks = [name for name, value in model.named_parameters() if value.ndim == 3 and "experts" in name]
    layers = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    layers = [name for name in layers if "attn" in name or "experts" in name or "mixer.in" in name]
    model = with_adapter(model_class.from_pretrained(base), target_modules=layers, target_parameters=stacks or None)
    merged = export(saved(model, tmp_path / "adapter"), tmp_path / "merged")
    torch.testing.assert_close(model_class.from_pretrained(merged).state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize("family", FAMILIES if os.environ.get("ALL_FAMILIES") else ["deepseek_v2"])
def test_a_pair_for_each_expert_adds_up_to_the_merged_files(tmp_path, capsys, family):
    model, base = tiny_model(family), tmp_path / "base"
    model.save_pretrained(base)
    stacks = [name for name, value in model.named_parameters() if value.ndim == 3 and "experts" in name]
    model = type(model).from_pretrained(base)
    adapter = saved(
        with_adapter(model, target_parameters=stacks or None, target_modules=[] if stacks else "all-linear"),
        tmp_path / "adapter",
    )
    if main([str(adapter), str(tmp_path / "served"), "--to", "vllm"]):
        assert family != "deepseek_v2" and "--to merged" in capsys.readouterr().err
        return
    before, after, factors = map(tensors_of, (base, export(adapter, tmp_path / "merged"), tmp_path / "served"))
    for key in filter(re.compile(r"\.experts\.\d+\.\w+\.weight").search, before):
        a, b = (factors[f"base_model.model.{key.removesuffix('weight')}lora_{factor}.weight"] for factor in "AB")
        torch.testing.assert_close(before[key] + b @ a, after[key])


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_a_multimodal_base(tmp_path, family):
    """Qwen3-VL's experts are stored transposed. Qwen3.5 trains as a text model, whose names are shorter."""
    base, whole = tmp_path / "base", transformers.AutoModelForImageTextToText
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 8}
    text = tiny_model(family).config.to_dict()
    whole.from_config(
        transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    ).save_pretrained(base)
    if family == "qwen3_vl_moe":
        exports.edit_tensors(
            base / "model.safetensors",
            lambda stored: {k: v.mT.contiguous() if v.ndim == 3 else v for k, v in stored.items()},
        )
    loader = whole if family == "qwen3_vl_moe" else transformers.AutoModelForCausalLM
    model = with_adapter(loader.from_pretrained(base), target_modules=["q_proj"], target_parameters=STACKS)
    merged = export(saved(model, tmp_path / "adapter"), tmp_path / "merged")
    assert outline(merged) == outline(base)
    torch.testing.assert_close(loader.from_pretrained(merged).state_dict(), model.merge_and_unload().state_dict())
    factors = tensors_of(export(tmp_path / "adapter", tmp_path / "served", "--to", "vllm"))
    assert "base_model.model.model.language_model.layers.3.mlp.experts.base_layer.lora_A.weight" in factors
