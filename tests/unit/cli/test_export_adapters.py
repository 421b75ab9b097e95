"""Adapters for PEFT and for servers, and the earlier stack's. `served` stands for the servers' loaders."""

import json
import re

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from helpers import exports
from helpers.exports import (
    EXPERTS,
    INNER,
    ROUTERS,
    STACKS,
    WIDTH,
    assert_same_logits,
    edit_json,
    everywhere,
    export,
    load,
    refusal,
    save_base,
    saved,
    with_adapter,
)

UNEVEN = {"use_rslora": True, "rank_pattern": {"gate_up_proj": 5}, "alpha_pattern": {"down_proj": 11, "q_proj": 2}}
ROLES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


@torch.no_grad()
def served(base, adapter):
    """The base with the adapter added, by a server's rules: one rank, one alpha, and factors found by name."""
    model, config = load(base), json.loads((adapter / "adapter_config.json").read_text())
    tensors = load_file(adapter / "adapter_model.safetensors")
    is_gpt_oss = model.config.model_type == "gpt_oss"
    for module in {re.fullmatch(r"base_model\.model\.(.+)\.lora_[AB]\.weight", key)[1] for key in tensors}:
        a, b = (tensors[f"base_model.model.{module}.lora_{factor}.weight"] for factor in "AB")
        b = b * config["lora_alpha"] / config["r"]
        assert module.removesuffix(".base_layer").split(".")[-1] in config["target_modules"]
        number, block, rest = re.fullmatch(r"model\.layers\.(\d)\.(\w+)\.(.+)", module).groups()
        block = getattr(model.model.layers[int(number)], block, None) or model.model.layers[int(number)].mlp
        if rest in ("experts", "experts.base_layer"):
            a, b = a.view(EXPERTS, config["r"], -1), b.view(-1, config["r"], EXPERTS)
            weight = block.experts.down_proj if rest == "experts" else block.experts.gate_up_proj
            weight += torch.einsum("eri,ore->eio", a, b)
            continue
        assert len(a) == config["r"]
        if found := re.fullmatch(r"experts\.(\d+)\.(\w+)", rest):
            half = ROLES.get(found[2])
            weight = (block.experts.down_proj if half is None else block.experts.gate_up_proj)[int(found[1])]
            weight = weight.T if is_gpt_oss else weight
            if half is not None:
                weight = weight[half::2] if is_gpt_oss else weight.chunk(2)[half]
        else:
            weight = (block.router if rest == "gate" and hasattr(block, "router") else block.get_submodule(rest)).weight
        weight += b @ a
    return model


def modules_in(adapter, layer=0):
    found = (
        re.search(rf"layers\.{layer}\.(.+)\.lora_A", key) for key in load_file(adapter / "adapter_model.safetensors")
    )
    return {match[1] for match in found if match}


def each_expert(block, *roles):
    return {f"{block}.experts.{expert}.{role}" for expert in range(EXPERTS) for role in roles}


USUAL = ("gate_proj", "up_proj", "down_proj")
FUSED = {f"self_attn.{name}_proj" for name in "qkv"}


@pytest.mark.parametrize(
    ("kind", "server", "modules"),
    [
        ("qwen", "vllm", {"mlp.gate", *each_expert("mlp", *USUAL)}),
        ("mixtral", "vllm", {"block_sparse_moe.gate", *each_expert("block_sparse_moe", "w1", "w2", "w3")}),
        ("granite", "vllm", {"block_sparse_moe.gate", *each_expert("block_sparse_moe", *USUAL)}),
        ("gpt_oss", "vllm", {"mlp.router", "mlp.experts", "mlp.experts.base_layer"}),
        ("mixtral", "sglang", FUSED | each_expert("block_sparse_moe", *USUAL)),
        ("gpt_oss", "sglang", FUSED | each_expert("mlp", *USUAL)),
        ("qwen", "ktransformers", FUSED | {"mlp.gate", *each_expert("mlp", *USUAL)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_served_adapter_has_the_servers_names_and_the_trained_update(tmp_path, kind, server, modules):
    base = save_base(tmp_path / "base", kind)
    targets = STACKS if server == "sglang" else [*STACKS, ROUTERS[kind]]
    model = with_adapter(load(base), target_modules=["q_proj"], target_parameters=targets, **UNEVEN)
    output = export(saved(model, tmp_path / "adapter"), tmp_path / "output", "--to", server)
    assert modules_in(output) == {"self_attn.q_proj", *modules}
    assert_same_logits(served(base, output), model)


@pytest.mark.parametrize("kind", ["module_list", "qwen", "gpt_oss"])
def test_experts_without_lora_get_zeros(tmp_path, kind):
    base = save_base(tmp_path / "base", kind.replace("module_list", "qwen"))
    if kind == "module_list":
        model = with_adapter(
            exports.with_module_list_experts(load(base)), target_modules=r".*1\.mlp\.experts\.1\d\.up_proj"
        )
    else:
        model = with_adapter(load(base), target_parameters=["layers.1.mlp.experts.gate_up_proj"])
    output = export(saved(model, tmp_path / "adapter"), tmp_path / "output", "--to", "vllm")
    flat = {"mlp.experts", "mlp.experts.base_layer"}
    assert modules_in(output, 0) == modules_in(output, 1) == (flat if kind == "gpt_oss" else each_expert("mlp", *USUAL))
    assert_same_logits(served(base, output), model)


@pytest.mark.parametrize(
    ("kind", "server", "settings", "cause"),
    [
        ("qwen", "sglang", {"target_parameters": ["mlp.gate.weight"]}, "mlp.gate.weight"),
        ("qwen", "vllm", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("qwen", "vllm", {"target_modules": ["q_proj"], "bias": "lora_only"}, "q_proj.bias"),
        ("granite", "vllm", {"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ("gpt_oss", "ktransformers", {"target_parameters": STACKS}, "GptOssForCausalLM"),
        ("mixtral", "ktransformers", {"target_parameters": STACKS}, "MixtralForCausalLM"),
    ],
)
def test_what_a_server_would_ignore_is_refused(tmp_path, capsys, kind, server, settings, cause):
    adapter = saved(with_adapter(load(save_base(tmp_path / "base", kind)), **settings), tmp_path / "adapter")
    message = refusal(capsys, adapter, "--to", server)
    assert cause in message and "--to merged" in message


def test_a_peft_adapter_comes_out_as_it_went_in(tmp_path):
    settings = everywhere("qwen") | UNEVEN | {"modules_to_save": ["lm_head"], "bias": "lora_only"}
    adapter = saved(with_adapter(load(save_base(tmp_path / "base", "qwen")), **settings), tmp_path / "adapter")
    output = export(adapter, tmp_path / "output", "--to", "peft")
    torch.testing.assert_close(exports.tensors_of(output), exports.tensors_of(adapter), atol=0, rtol=0)
    assert json.loads((output / "adapter_config.json").read_text()) == json.loads(
        (adapter / "adapter_config.json").read_text()
    )


def save_earlier(base, folder, rank, alpha):
    """What kt-kernel saves, and the model that it stands for. Its PEFT left grouped experts alone."""
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    model = with_adapter(load(base), target_modules=["q_proj", *(f"shared_expert.{name}" for name in targets[1:])])
    edit_json(saved(model, folder) / "adapter_config.json", target_modules=targets, lora_dropout=0.1)
    model, tensors = model.merge_and_unload(), {}
    for number, layer in enumerate(model.model.layers):
        weights = (*layer.mlp.experts.gate_up_proj.data.split(INNER, 1), layer.mlp.experts.down_proj.data)
        for role, weight in zip(("gate", "up", "down"), weights, strict=True):
            a, b = (
                torch.randn(EXPERTS, *shape).bfloat16() / 8
                for shape in ((rank, weight.shape[2]), (weight.shape[1], rank))
            )
            tensors |= {f"layers.{number}.experts.{role}_lora_a": a, f"layers.{number}.experts.{role}_lora_b": b}
            weight += alpha / rank * b.float() @ a.float()
    save_file(tensors, folder / "fused_expert_lora.safetensors")
    manifest = {"version": 1, "status": "ready", "lora": {"rank": rank, "alpha": alpha}}
    (folder / "kt_adapter_manifest.json").write_text(json.dumps(manifest))
    return model


def test_the_earlier_stacks_adapter_exports_to_everything(tmp_path):
    base, earlier = save_base(tmp_path / "base", "qwen"), tmp_path / "earlier"
    model = save_earlier(base, earlier, rank=4, alpha=12.0)
    assert_same_logits(load(export(earlier, tmp_path / "merged")), model)
    assert_same_logits(PeftModel.from_pretrained(load(base), export(earlier, tmp_path / "peft", "--to", "peft")), model)
    output = export(earlier, tmp_path / "served", "--to", "ktransformers")
    assert_same_logits(served(base, output), model)
    assert json.loads((output / "adapter_config.json").read_text())["r"] == 4


def test_the_earlier_stacks_adapter_needs_no_manifest_and_no_model_class(tmp_path, announced):
    base, earlier = save_base(tmp_path / "base", "qwen"), tmp_path / "earlier"
    model = save_earlier(base, earlier, rank=3, alpha=5)
    (earlier / "kt_adapter_manifest.json").unlink()
    edit_json(base / "config.json", model_type="remote_moe")
    merged, adapter = export(earlier, tmp_path / "merged"), export(earlier, tmp_path / "peft", "--to", "peft")
    assert "lora_alpha" in announced()[0]
    for folder in (base, merged):
        edit_json(folder / "config.json", model_type="qwen2_moe")
    assert_same_logits(load(merged), model)
    assert_same_logits(PeftModel.from_pretrained(exports.with_module_list_experts(load(base)), adapter), model)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: {k: v for k, v in tensors.items() if "1.experts.up_lora_b" not in k}, "up_lora_b"),
        (lambda tensors: {k: v for k, v in tensors.items() if "layers.1" not in k}, "layers [0]"),
        (lambda tensors: {k: v[:6] for k, v in tensors.items()}, "does not fit"),
        (lambda tensors: tensors | {"layers.0.lora_experts.weight": torch.ones(WIDTH)}, "lora_experts"),
    ],
)
def test_a_fused_file_that_does_not_fit_is_refused(tmp_path, capsys, change, cause):
    save_earlier(save_base(tmp_path / "base", "qwen"), tmp_path / "earlier", rank=4, alpha=8)
    exports.edit_tensors(tmp_path / "earlier" / "fused_expert_lora.safetensors", change)
    assert cause in refusal(capsys, tmp_path / "earlier")
