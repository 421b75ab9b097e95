"""Tiny checkpoints with each publisher's config keys and tensor names, beside a plain one with the same weights.

The plain weights come from Transformers' and compressed-tensors' own dequantization.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from compressed_tensors.compressors.naive_quantized.base import FloatQuantizationCompressor, IntQuantizationCompressor
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from helpers.formats import fp8_settings, int4_scheme, int4_settings, to_int4

E4M3, BLOCK = torch.float8_e4m3fn, 32
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
LATENT = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 32}
LATENT |= {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
V4 = {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 64, "q_lora_rank": 32, "o_groups": 2}
V4 |= {"o_lora_rank": 32, "index_n_heads": 2, "index_head_dim": 64, "mlp_layer_types": ["moe"] * 2}
V4 |= {"layer_types": ["sliding_attention"] * 2}
VISION = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
FAMILIES = {
    "qwen": lambda: transformers.Qwen3MoeConfig(**SIZES, num_experts=4),
    "glm": lambda: transformers.Glm4MoeConfig(**SIZES, n_routed_experts=4, head_dim=32),
    "v3": lambda: transformers.DeepseekV3Config(**SIZES, **LATENT),
    "v4": lambda: transformers.DeepseekV4Config(**SIZES | V4),
    "llama4": lambda: transformers.Llama4TextConfig(
        **SIZES | {"intermediate_size": 32}, intermediate_size_mlp=96, num_local_experts=4, head_dim=32
    ),
    "k2.5": lambda: transformers.Kimi_K25Config(
        text_config=SIZES | LATENT | {"model_type": "deepseek_v3"}, vision_config=VISION, projection_hidden_size=64
    ),
}


def fp8(scale_name, block=None, dtype=torch.float32, **beside):
    """`block` is the rows and columns that share a scale. Without it, the whole matrix has one."""

    def store(weight):
        values, grid = (weight * 16).to(E4M3), [n // size for n, size in zip(weight.shape, block or (), strict=False)]
        scales = (torch.rand(grid) + 0.5) / 16
        if dtype != torch.float32:
            scales = torch.randint(122, 125, grid, dtype=torch.uint8).view(dtype)
        plain = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
        return {"weight": values, scale_name: scales} | {key: torch.tensor(v) for key, v in beside.items()}, plain

    return store


def fp8_by_channel(weight):
    stored = {"weight": (weight * 16).to(E4M3), "weight_scale": (torch.rand(len(weight), 1) + 0.5) / 16}
    scheme = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    return stored, FloatQuantizationCompressor.decompress(stored, scheme)["weight"]


def v4_fp4(weight):
    rows, columns = weight.shape
    values = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
    scales = torch.randint(120, 123, (rows, columns // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    return {"weight": values, "scale": scales}, Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def compressed_nvfp4(weight):
    """The factor is a power of two, so that the library's result in bf16 is exact."""
    rows, columns = weight.shape
    stored = {
        "weight_packed": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
        "weight_scale": (torch.rand(rows, columns // 16) * 448).to(E4M3),
        "weight_global_scale": torch.randint(12, 15, (1,)).exp2(),
    }
    plain = NVFP4PackedCompressor.decompress(stored, preset_name_to_scheme("NVFP4", ["Linear"]))["weight"]
    return stored | {"input_global_scale": torch.ones(1)}, plain.float()


def modelopt_nvfp4(weight):
    stored, plain = compressed_nvfp4(weight)
    factor = 1 / stored["weight_global_scale"][0]
    names = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"], "weight_scale_2": factor}
    return names | {"input_scale": torch.tensor(1.0)}, plain


def int4(weight):
    stored = to_int4(weight, 32)
    return stored, PackedQuantizationCompressor.decompress(stored, int4_scheme(32))["weight"].float()


def int8_by_channel(weight):
    values = torch.randint(-128, 128, weight.shape, dtype=torch.int8)
    stored = {"weight": values, "weight_scale": (torch.rand(len(weight), 1) + 0.5) / 1024}
    return stored, IntQuantizationCompressor.decompress(stored, preset_name_to_scheme("W8A8", ["Linear"]))["weight"]


def asymmetric_int4(weight):
    """The plain weights are worked out here, since what matters is that no zero point is lost."""
    scheme, grid = preset_name_to_scheme("W4A16_ASYM", ["Linear"]), (len(weight), weight.shape[1] // 32)
    scheme.weights.group_size = 32
    scales, zeros = (torch.rand(grid) + 0.5) / 64, torch.randint(-3, 3, grid, dtype=torch.int8)
    plain = (torch.randint(-8, 8, (*grid, 32)) - zeros[..., None]).mul(scales[..., None]).flatten(1)
    whole = {"weight": plain, "weight_scale": scales, "weight_zero_point": zeros}
    return PackedQuantizationCompressor.compress(whole, scheme), plain


def mixed_precision():
    """Asymmetric int4 for the experts, and FP8 for the other layers."""
    groups = {
        name: compressed(format, preset)["quantization_config"]["config_groups"]["group_0"] | {"format": format}
        for name, format, preset in (("a", "float-quantized", "FP8_DYNAMIC"), ("b", "pack-quantized", "W4A16_ASYM"))
    }
    groups["b"]["targets"], groups["b"]["weights"]["group_size"] = [r"re:.*\.experts\..*"], 32
    return with_settings({"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups})


def compressed(format, preset):
    group = json.loads(preset_name_to_scheme(preset, ["Linear"]).model_dump_json())
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}
    return {"quantization_config": settings}


def with_settings(settings, **others):
    return {"quantization_config": settings, **others}


class Layout(NamedTuple):
    family: str
    held_as: str
    config: dict  # the keys that the publisher adds to config.json
    experts: Callable
    dense: Callable | None = None  # for the attention's and the shared experts' weights
    modelopt_file: dict | None = None


BLOCKS, IN_BLOCKS = fp8_settings(BLOCK, BLOCK), fp8("weight_scale_inv", (BLOCK, BLOCK))
V4_SETTINGS, V4_FP8 = BLOCKS | {"scale_fmt": "ue8m0"}, fp8("scale", (BLOCK, BLOCK), torch.float8_e8m0fnu)
MX, STATIC = fp8("weight_scale_inv", (1, 32), torch.uint8), fp8("weight_scale_inv", activation_scale=1.0)
MODELOPT_FP8, MISTRAL = fp8("weight_scale", input_scale=1.0), fp8("qscale_weight", (BLOCK, BLOCK))
STATIC_SETTINGS = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
KIMI_K2 = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
LAYOUTS = {
    "kimi-k2": Layout("v3", "fp8", with_settings(BLOCKS, **KIMI_K2), IN_BLOCKS, IN_BLOCKS),
    "kimi-k2.5": Layout("k2.5", "int4", with_settings(int4_settings(32)), int4),
    "deepseek-v4": Layout("v4", "mxfp4", with_settings(V4_SETTINGS, expert_dtype="fp4"), v4_fp4, V4_FP8),
    "deepseek-v4-base": Layout("v4", "fp8", with_settings(V4_SETTINGS, expert_dtype="fp8"), V4_FP8, V4_FP8),
    "mxfp8": Layout("qwen", "fp8", with_settings({"quant_method": "mxfp8", "weight_block_size": [1, 32]}), MX, MX),
    "qscale": Layout("v3", "fp8", with_settings(BLOCKS), MISTRAL, MISTRAL),
    "glm-4.5": Layout("glm", "fp8", compressed("float-quantized", "FP8_DYNAMIC"), fp8_by_channel, fp8_by_channel),
    "llama4-fp8": Layout("llama4", "fp8", compressed("float-quantized", "FP8_DYNAMIC"), fp8_by_channel),
    "static-fp8": Layout("qwen", "fp8", with_settings(STATIC_SETTINGS), STATIC, STATIC),
    "modelopt-fp8": Layout(
        "qwen", "fp8", with_settings({"quant_method": "modelopt", "quant_algo": "FP8"}), MODELOPT_FP8, MODELOPT_FP8
    ),
    "modelopt-fp8-file": Layout("qwen", "fp8", {}, MODELOPT_FP8, MODELOPT_FP8, {"quant_algo": "FP8"}),
    "modelopt-nvfp4-file": Layout("qwen", "nvfp4", {}, modelopt_nvfp4, MODELOPT_FP8, {"quant_algo": "NVFP4"}),
    "compressed-nvfp4": Layout(
        "qwen", "nvfp4", compressed("nvfp4-pack-quantized", "NVFP4"), compressed_nvfp4, compressed_nvfp4
    ),
}
# What cannot stay packed. The tests load it in fp32.
DEQUANTIZED = {
    "w8a8": Layout("qwen", "fp32", compressed("int-quantized", "W8A8"), int8_by_channel, int8_by_channel),
    "mixed": Layout("qwen", "fp32", mixed_precision(), asymmetric_int4, fp8_by_channel),
}
PACKED = list(LAYOUTS)
LAYOUTS |= DEQUANTIZED
_EXPERT, _DENSE = r"\.experts\.\d+\.\w+\.weight$", r"(\.o_proj|\.wq_a|\.shared_experts\.\w+)\.weight$"


def auto_class(name):
    is_multimodal = LAYOUTS[name].family == "k2.5"
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def publish(folder, name):
    """Save the layout in `folder / "stored"`, which is returned, and its weights in fp32 in `folder / "plain"`."""
    layout = LAYOUTS[name]
    torch.manual_seed(0)
    model = auto_class(name).from_config(FAMILIES[layout.family](), dtype=torch.bfloat16)
    for side in ("stored", "plain"):
        model.save_pretrained(folder / side)
    stored, plain, stores = {}, load_file(folder / "plain" / "model.safetensors"), []
    stacks = {key: plain.pop(key) for key in list(plain) if layout.family == "llama4" and ".experts." in key}
    for key, stack in stacks.items():  # its FP8 checkpoint has each expert's linear layers apart
        plain[key] = stack.float()
        names = key.rpartition(".")[2].split("_")[:-1]
        for expert, matrix in enumerate(plain[key]):
            for part, weight in zip(names, matrix.T.chunk(len(names)), strict=True):
                parts, weight[:] = layout.experts(weight.contiguous())
                stored |= {f"{key.rpartition('.')[0]}.{expert}.{part}_proj.{n}": value for n, value in parts.items()}
        stores.append(layout.experts)
    for key, weight in [each for each in plain.items() if each[0] not in stacks]:
        store = layout.experts if re.search(_EXPERT, key) else layout.dense if re.search(_DENSE, key) else None
        stores.append(store)
        parts, plain[key] = store(weight) if store else ({"weight": weight}, weight)
        stored |= {key.removesuffix("weight") + part if store else key: value for part, value in parts.items()}
    assert {layout.experts, layout.dense} <= set(stores)
    for side, tensors in (("stored", stored), ("plain", plain)):
        save_file({key: t.clone() for key, t in tensors.items()}, folder / side / "new", {"format": "pt"})
        (folder / side / "new").replace(folder / side / "model.safetensors")
    config = json.loads((folder / "stored" / "config.json").read_text())
    config.get("text_config", config).update(layout.config)
    (folder / "stored" / "config.json").write_text(json.dumps(config))
    if layout.modelopt_file:
        (folder / "stored" / "hf_quant_config.json").write_text(json.dumps({"quantization": layout.modelopt_file}))
    return folder / "stored"
