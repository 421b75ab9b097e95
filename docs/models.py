"""Popular models, by the sizes and the quantization that their publishers' `config.json` files give."""

import transformers as t

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
QWEN3 = {"num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128, "num_key_value_heads": 4}

# The class of each one's configuration, and what differs from that class's defaults.
MODELS = {
    "Qwen3-30B-A3B": (t.Qwen3MoeConfig, QWEN3 | {"num_hidden_layers": 48}),
    "Qwen3-Next-80B-A3B": (t.Qwen3NextConfig, {}),
    "GLM-4.5-Air": (t.Glm4MoeConfig, {"head_dim": 128}),
    "Llama 4 Scout": (t.Llama4TextConfig, {}),
    "gpt-oss-120b": (t.GptOssConfig, MXFP4),
    "Qwen3-235B-A22B": (
        t.Qwen3MoeConfig,
        QWEN3
        | {"num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 1536},
    ),
    "DeepSeek-V3": (t.DeepseekV3Config, FP8),
    "Kimi K2": (
        t.DeepseekV3Config,
        FP8
        | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "vocab_size": 163840}
        | {"num_attention_heads": 64, "num_key_value_heads": 64},
    ),
}
