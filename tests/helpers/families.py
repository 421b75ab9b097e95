"""Every MoE family in the installed Transformers, shrunk from its default configuration."""

import importlib
import re
from pathlib import Path

import torch
import transformers
from torch import nn

_SOURCES = {
    file.parent.name: source
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if file.stem == f"modeling_{file.parent.name}"
    and re.search(r"^class \w*(Experts|MoE|Moe(Block|MLP|Layer))\(", source := file.read_text("utf-8"), re.MULTILINE)
}
FAMILIES = list(_SOURCES)
VOCAB, WIDTH = 128, 64

# The first pattern that matches a whole-number field gives its new value.
_SMALL = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size|d_model|moe_hidden_size": WIDTH,
    r".*(intermediate|ffn_hidden|latent)_size.*|d_ff|.*ffn_dim|.*_inter_dim": 24,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k(_experts)?": 2,
    r"n_group|topk_group|num_expert_group": 1,
    r"(swa_|linear_|index_|mamba_)?(num|n)_(attention_|key_value_|key_|value_|kv_|global_key_value_)?heads": 4,
    r".*lora_rank": 16,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"max_position_embeddings|max_seq_len": 256,
}
_LAYERS = r"num_hidden_layers|num_layers|n_layers|num_decoder_layers|(en|de)coder_layers"
# What the patterns cannot know about a family.
_ROUTING = {"num_experts": 4, "top_k_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SPARSE = ["dense", "sparse", "sparse", "sparse"]
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_EXTRA = {
    "deepseek_ocr2": _ROUTING | {"mlp_layer_types": _SPARSE},
    "deepseek_v2": _ROUTING,
    "diffusion_gemma": _ROUTING,
    "doge": {"is_moe": True},
    "dots1": _ROUTING | {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note": {"layer_types": ["indexed_attention"] * 4},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 16], "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "gemma4": _ROUTING | {"enable_moe_block": True},
    "glm4v_moe": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"num_key_value_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 2},
    "qwen4_exp": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "step3p7": {"sliding_window": 8},
    "vitpose_backbone": {"part_features": 16, "image_size": [32, 32]},
    "zaya": {"num_experts_per_tok": 1},
}


def is_on_common_interface(family):
    return "@use_experts_implementation" in _SOURCES[family]


def _shrunk(config_class, family, layers=4, **options):
    defaults, values = config_class().to_dict(), {}
    for name, default in defaults.items():
        if name in config_class.sub_configs and default is not None:
            sub_class = type(getattr(config_class(), name))
            values[name] = _shrunk(sub_class, family)
        elif re.fullmatch(_LAYERS, name) and type(default) is int:
            values[name] = layers
        elif name.endswith("token_id") and default is not None:
            values[name] = 0
        elif type(default) is int:
            size = next((size for pattern, size in _SMALL.items() if re.fullmatch(pattern, name)), None)
            if size is not None and default > 0:
                values[name] = size
    values |= {name: value for name, value in _EXTRA.get(family, {}).items() if name in defaults}
    config = config_class(**values | options)
    if family == "dbrx" and "kv_n_heads" in defaults:  # its model reads fields that its configuration lacks
        config.rope_theta, config.clip_qkv = 1e4, 8.0
    return config


def tiny_model(family, **options):
    """The family's first model that can be built tiny, has experts and runs on token ids or images alone."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    classes = [
        value
        for name, value in vars(module).items()
        if isinstance(value, type)
        and issubclass(value, transformers.PreTrainedModel)
        and value.__module__ == module.__name__
        and "PreTrained" not in name
    ]
    errors = []
    for model_class in sorted(classes, key=lambda candidate: not re.search("ForCausalLM|Text", candidate.__name__)):
        try:
            return _build(model_class, family, options)
        except Exception as error:
            errors.append(error)
    raise ExceptionGroup(f"No model of {family} can be built tiny. Add what it needs to _EXTRA.", errors)


def _build(model_class, family, options):
    config = _shrunk(model_class.config_class, family, **options)
    config._experts_implementation = "eager"
    with torch.device("meta"):
        outline = model_class(config)
    assert any(re.search("Experts$|Mo[eE]$", type(module).__name__) for module in outline.modules()), "no experts"
    assert outline.num_parameters() < 2e7, "too large"
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        loss_of(model, 0)
    return model


def loss_of(model, step, device="cpu"):
    generator = torch.Generator().manual_seed(step)
    if model.main_input_name == "pixel_values":
        images = torch.randn(2, 3, 32, 32, generator=generator).to(device, model.dtype)
        return model(pixel_values=images, dataset_index=torch.tensor([0, 3], device=device))[0][0].exp().mean()
    ids = torch.randint(1, VOCAB, (2, 8), generator=generator).to(device)
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    output = model(input_ids=ids, use_cache=False, **extra)[0].flatten(0, 1).float()
    return nn.functional.cross_entropy(output, ids.flatten() % output.shape[-1])
