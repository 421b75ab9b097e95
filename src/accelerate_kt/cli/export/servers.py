"""What each inference server's LoRA loader accepts, as read from vLLM 0.35, SGLang 1.0 and sglang-kt 0.7."""

from typing import NamedTuple

_ATTENTION = ("q_proj", "k_proj", "v_proj")
_LATENT_ATTENTION = ("q_a_proj", "kv_a_proj_with_mqa")
_MLP = ("gate_proj", "up_proj")
_COMMON = frozenset(
    {*_ATTENTION, *_LATENT_ATTENTION, *_MLP, "o_proj", "down_proj", "q_b_proj", "kv_b_proj", "out_proj"}
)
_QWEN_3_5 = frozenset({"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"})
_GRANITE = ("GraniteMoeForCausalLM",)
_QWEN_STACKED = ("Qwen3_5MoeForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")


class Server(NamedTuple):
    """The layers on which a server applies LoRA, and the layout in which it expects the experts' factors."""

    title: str
    # Dense layers, by the end of their names. A server skips others, often without an error.
    layers: frozenset[str]
    # Architectures whose files stack their experts, and that take a pair of factors for each expert.
    stacked: tuple[str, ...]
    # Architectures that take PEFT's two flat pairs.
    flat: tuple[str, ...] = ()
    # Layers that it fuses, and so needs LoRA on all or none of.
    fused: tuple[tuple[str, ...], ...] = ()
    # Whether an expert's projections are named as in the base's files, such as `w1`, and not always as `gate_proj`.
    keeps_projection_names: bool = False
    # Where it looks for a layer's experts, if that is not where the base's files have them.
    experts_path: str | None = None


SERVERS = {
    "vllm": Server(
        "vLLM",
        _COMMON | _QWEN_3_5 | {"gate", "router", "shared_expert_gate", "in_proj_qkvz", "in_proj_ba"},
        stacked=(*_GRANITE, "Qwen3_5MoeForCausalLM"),
        flat=("GptOssForCausalLM", *_QWEN_STACKED),
        keeps_projection_names=True,
    ),
    "sglang": Server(
        "SGLang",
        _COMMON | {"in_proj_qkvz"},
        stacked=(*_GRANITE, "GptOssForCausalLM", "Qwen3_5MoeForCausalLM", *_QWEN_STACKED),
        fused=(_ATTENTION, _LATENT_ATTENTION, _MLP),
    ),
    "ktransformers": Server(
        "KTransformers",
        _COMMON | _QWEN_3_5 | {"gate", "shared_expert_gate"},
        stacked=("Qwen3_5MoeForCausalLM", *_QWEN_STACKED),
        fused=(_ATTENTION, _MLP),
        experts_path="model.layers.{}.mlp.experts",
    ),
}
