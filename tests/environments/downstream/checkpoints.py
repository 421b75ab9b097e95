"""Tiny checkpoints that kt-kernel can load. Each function writes one and returns the same model in plain PyTorch."""

import json

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

VOCAB, WIDTH, EXPERTS = 64, 128, 4
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "moe_intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.05,
    "use_cache": False,
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Only the names that kt-kernel does not also accept in Transformers' spelling.
NATIVE_NAMES = {
    "model.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    "hc_head.hc_": "hc_head_",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
}


def _build(config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").bfloat16()


def _qwen():
    return _build(transformers.Qwen3MoeConfig(**COMMON, num_experts=EXPERTS, architectures=["Qwen3MoeForCausalLM"]))


def bf16(folder):
    model = _qwen()
    model.save_pretrained(folder)
    return model.float()


def with_module_list_experts():
    """The bf16 model with a module for each expert, as remote code has. Only kt-kernel can run it."""
    model = _qwen()
    for block in (layer.mlp for layer in model.model.layers):
        mlps = [Qwen3MoeMLP(model.config, intermediate_size=WIDTH) for _ in range(EXPERTS)]
        for mlp, gate_up, down in zip(mlps, block.experts.gate_up_proj, block.experts.down_proj, strict=True):
            names = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")
            mlp.load_state_dict(dict(zip(names, (*gate_up.chunk(2), down), strict=True)))
        block.experts = torch.nn.ModuleList(mlps).bfloat16()
    return model


def mxfp4(folder):
    """kt-kernel reads this format only from DeepSeek-V4's own layout."""
    config = transformers.DeepseekV4Config(
        **COMMON,
        n_routed_experts=EXPERTS,
        layer_types=["sliding_attention"] * 2,
        mlp_layer_types=["moe"] * 2,
        q_lora_rank=32,
        o_lora_rank=32,
        o_groups=2,
        hc_mult=2,
        hc_sinkhorn_iters=2,
    )
    model, tensors = _build(config), {}
    for name, tensor in model.state_dict().items():
        if ".experts." not in name:
            for ours, native in NATIVE_NAMES.items():
                name = name.replace(ours, native)
            tensors[name] = tensor
    for number, layer in enumerate(model.model.layers):
        gate, up = layer.mlp.experts.gate_up_proj.detach().chunk(2, dim=1)
        for projection, stack in {"w1": gate, "w3": up, "w2": layer.mlp.experts.down_proj.detach()}.items():
            for expert, weight in enumerate(stack):
                prefix = f"layers.{number}.ffn.experts.{expert}.{projection}"
                tensors[f"{prefix}.weight"], tensors[f"{prefix}.scale"] = _fill_with_mxfp4(weight)

    quantization = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    settings = config.to_dict() | {"architectures": [type(model).__name__], "quantization_config": quantization}
    folder.mkdir()
    save_file(tensors, folder / "weights.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "weights.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return model.float()


def _fill_with_mxfp4(weight):
    """Random values that the format holds exactly. Returns their packed codes and scales."""
    codes = torch.randint(16, weight.shape, dtype=torch.uint8)
    scales = 2.0 ** torch.randint(-6, -4, (weight.shape[0], weight.shape[1] // 32))
    weight.copy_(E2M1[codes.long()] * scales.repeat_interleave(32, dim=1))
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.to(torch.float8_e8m0fnu)
