"""Each publisher's layout stays packed, trains, resumes, exports and is estimated like its dequantized weights."""

import functools
import json
import sys

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import accelerate_kt
from accelerate_kt.cli.estimate.shape import build, read_config, shape_of
from accelerate_kt.kernels import bindings
from accelerate_kt.kernels.build import library
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights.storage import local_weights, quantized_storage
from accelerate_kt.quantization.base import QuantizedTensor
from accelerate_kt.utils.digest import digest_of, local_parts
from helpers.commands import run
from helpers.exports import STACKS, export
from helpers.loading import edit_json, launched
from helpers.published import DEQUANTIZED, LAYOUTS, PACKED, auto_class, publish
from helpers.training import assert_matches, batch, make_accelerator, make_optimizer, train_plain, train_prepared


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda name: publish(tmp_path_factory.mktemp("published"), name))


def load(name, folder):
    return auto_class(name).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=[], target_parameters=STACKS, init_lora_weights=False))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=batch(0)).logits


def train_and_resume(name, folder, output):
    def prepared():
        launched()
        accelerator, model = make_accelerator(), with_lora(load(name, folder))
        return accelerator, *accelerator.prepare(model, make_optimizer(model))

    accelerator, model, optimizer = prepared()
    record = train_prepared(accelerator, model, optimizer)
    accelerator.save_state(output / "state")
    model.save_pretrained(output / "adapter")
    accelerator, resumed, _ = prepared()
    accelerator.load_state(output / "state")
    assert torch.equal(logits(resumed), logits(model))
    return record, accelerate_kt.describe(resumed).weight_format


@pytest.mark.parametrize(("name", "size"), [*((name, 1) for name in LAYOUTS), ("kimi-k2", 2), ("compressed-nvfp4", 2)])
def test_lora_trains_resumes_and_exports(ranks, published, tmp_path, name, size):
    plain = (folder := published(name)).with_name("plain")
    records, formats = zip(*ranks(size).run(train_and_resume, name, folder, tmp_path), strict=True)
    assert set(formats) == {LAYOUTS[name].held_as}
    assert_matches(records, train_plain(with_lora(load(name, plain))), tolerance=1e-4)

    merged = export(tmp_path / "state", tmp_path / "merged", "--base", folder)
    assert not (merged / "hf_quant_config.json").exists()
    config = json.loads((merged / "config.json").read_text())
    assert "quantization_config" not in json.dumps(config)
    (merged / "config.json").write_bytes((plain / "config.json").read_bytes())  # stock cannot load Kimi K2's
    expected = PeftModel.from_pretrained(load(name, plain), tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(load(name, merged).state_dict(), expected.state_dict(), rtol=2**-7, atol=2e-3)


@pytest.mark.parametrize("name", DEQUANTIZED)
def test_what_cannot_stay_packed_says_so_and_can_be_quantized_anew(published, announced, name):
    launched("nl4")
    model = make_accelerator().prepare(load(name, published(name)).requires_grad_(False))
    assert sum("cannot stay as" in said and "is dequantized" in said for said in announced()) == 1
    assert accelerate_kt.describe(model).weight_format == "nl4"


@pytest.mark.parametrize("name", PACKED)
def test_experts_stay_packed_for_the_kernel_and_are_never_dequantized_whole(published, monkeypatch, name):
    plain = dict(load(name, published(name).with_name("plain")).named_parameters())
    launched()
    model = load(name, published(name)).requires_grad_(False)
    with monkeypatch.context() as patch:
        patch.delattr(bindings, "dequantize")
        patch.delattr(QuantizedTensor, "dequantize")
        model = make_accelerator().prepare(model)
    experts = {key: p for key, p in model.named_parameters() if ".experts." in key}
    assert len(experts) == 2 * len(hosted_layers(model))
    for key, parameter in experts.items():
        assert bindings.supports(torch.float32, local_weights(parameter)) == (library() is not None)
        assert digest_of([quantized_storage(parameter).digest_parts]) == digest_of([local_parts(plain[key])])
        assert torch.equal(local_weights(parameter).dequantize(torch.float32), plain[key])

    estimated = shape_of(build(read_config(str(published(name))))).quantized_as
    held = accelerate_kt.describe(model).host_bytes / sum(p.numel() for p in experts.values())
    assert estimated.name == LAYOUTS[name].held_as
    # In rows this short, the four bytes of a row's own scale count, and so do those of a block's.
    assert 0 <= held - estimated.bytes_per_weight <= 4 / 32


@pytest.mark.parametrize("name", ["w8a8", "kimi-k2", "deepseek-v4", "compressed-nvfp4"])
def test_a_loaded_models_config_loads_the_checkpoint_again(published, name):
    launched()
    first = load(name, published(name))
    second = auto_class(name).from_pretrained(published(name), config=first.config, dtype=torch.float32)
    assert torch.equal(logits(second), logits(first))


def test_scales_that_no_configuration_explains_are_refused(tmp_path):
    edit_json((folder := publish(tmp_path, "w8a8")) / "config.json", quantization_config=None)
    launched()
    with pytest.raises(ValueError, match="is not part of its format"):
        load("w8a8", folder)


@pytest.mark.parametrize("loader", ["accelerate_kt", "its own class"])
def test_kimi_k2_by_other_routes(published, loader):
    expected = logits(load("kimi-k2", (folder := published("kimi-k2")).with_name("plain")))
    if loader == "its own class":
        launched()
    source = accelerate_kt if loader == "accelerate_kt" else transformers.DeepseekV3ForCausalLM
    torch.testing.assert_close(logits(source.from_pretrained(folder, dtype=torch.float32)), expected)


@pytest.mark.commands
def test_kimi_k2_in_a_script_that_imports_only_the_auto_class(published):
    script = (
        "import sys; from transformers import AutoConfig; print(AutoConfig.from_pretrained(sys.argv[1]).model_type)"
    )
    assert run(sys.executable, "-c", script, published("kimi-k2"), ACCELERATE_USE_KT="1").stdout == "deepseek_v3\n"


def test_our_from_pretrained_loads_a_multimodal_model(published):
    expected = logits(load("kimi-k2.5", (folder := published("kimi-k2.5")).with_name("plain")))
    model = accelerate_kt.from_pretrained(folder, dtype=torch.float32)
    assert accelerate_kt.describe(model).weight_format == "int4"
    torch.testing.assert_close(logits(model), expected)


def test_experts_that_nothing_is_loaded_into_are_an_error(published):
    folder = published("kimi-k2").with_name("plain")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.model_type = "another_name"  # under which Transformers does not stack the stored experts
    launched()
    with pytest.raises(ValueError, match=r"hold nothing .*experts\.down_proj.*random.*`another_name`"):
        transformers.DeepseekV3ForCausalLM.from_pretrained(folder, config=config)


def test_experts_that_only_transformers_quantizer_sees_and_cannot_load_are_refused_by_name(tmp_path):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": [".*"]}
    edit_json((folder := publish(tmp_path, "w8a8").with_name("plain")) / "config.json", quantization_config=settings)
    tensors = load_file(file := folder / "model.safetensors")
    renamed = {
        key.replace("proj.weight", "proj.qweight") if ".experts." in key else key: t for key, t in tensors.items()
    }
    save_file({key: tensor.clone() for key, tensor in renamed.items()}, file, {"format": "pt"})
    launched()
    with pytest.raises(ValueError, match='quantized with "bitsandbytes", which neither'):
        load("w8a8", folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"), ({"quant_method": "novel"}, "`novel`")],
)
def test_a_format_that_transformers_would_skip_is_refused_by_name(tmp_path, settings, cause):
    edit_json((folder := publish(tmp_path, "modelopt-fp8")) / "config.json", quantization_config=settings)
    launched()
    with pytest.raises(ValueError, match=f"is not supported: .*{cause}"):
        load("modelopt-fp8", folder)
