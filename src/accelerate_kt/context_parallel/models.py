"""What a model's classes and configuration say about splitting its sequences."""

import inspect
import sys
from typing import TYPE_CHECKING, Any

from torch import nn

from accelerate_kt.patching.checks import marker

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Call = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of a `forward`, by position and by name


def transformers_models(model: nn.Module) -> list["PreTrainedModel"]:
    """Return the Transformers models in `model` that take `input_ids`, outermost first."""
    library = sys.modules.get("transformers.modeling_utils")
    parts = [part for part in model.modules() if library and isinstance(part, library.PreTrainedModel)]
    return [part for part in parts if "input_ids" in parameters_of(part)]


def is_peft_model(module: nn.Module) -> bool:
    """Whether the module is a `PeftModel`, which calls the inner model's `forward` and so skips its hooks."""
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel)


def core_of(model: object) -> Any:
    """Return the model inside the wrappers of torch.compile and PEFT."""
    inner = marker(model, "_orig_mod", model)
    return marker(inner.get_base_model(), "_orig_mod", inner.get_base_model()) if is_peft_model(inner) else inner


def is_from_transformers(model: nn.Module) -> bool:
    """Whether the model inside those wrappers is one of Transformers'."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(core_of(model), library.PreTrainedModel)


def parameters_of(model: nn.Module) -> dict[str, inspect.Parameter]:
    """Return the parameters of the unwrapped model's `forward`, without `self`."""
    return dict(list(inspect.signature(type(core_of(model)).forward).parameters.items())[1:])


def arguments_by_name(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call by name, without those that are None."""
    names = list(parameters_of(model))
    outer = list(inspect.signature(type(marker(model, "_orig_mod", model)).forward).parameters)[1:]
    named = dict(zip(outer if outer[:1] == names[:1] else names, args, strict=False)) | kwargs  # PEFT's order differs
    return {name: value for name, value in named.items() if value is not None}


def require_splittable(model: nn.Module) -> None:
    """Refuse a model whose class or configuration shows that it cannot run context parallel."""
    if not is_from_transformers(model) and not getattr(model, "supports_context_parallel", True):
        raise ValueError(f"{type(model).__name__} says that it does not support context parallelism.")
    for part in transformers_models(model):
        if reason := _unsupported_reason(part):
            raise ValueError(f"{type(part).__name__} does not support context parallelism: {reason}")


def _unsupported_reason(model: "PreTrainedModel") -> str | None:
    config = model.config.get_text_config()
    remedy = "Use a model with full attention in every layer, or set `cp_size` to 1."
    layer_types = getattr(config, "layer_types", None)
    if others := sorted(set(layer_types or ()) - {"full_attention"}):
        return f"it has layers of type {', '.join(others)}. {remedy}"
    for limit in ("index_topk",) if layer_types else ("index_topk", "sliding_window", "attention_chunk_size"):
        if getattr(config, limit, None):
            return f"its `{limit}` limits which tokens see each other. {remedy}"
    if model.config.is_encoder_decoder or not marker(model, "_supports_context_parallel", True):
        return f"tokens meet outside self-attention. {remedy}"
    if config._attn_implementation != "sdpa":
        return (
            f"with `{config._attn_implementation}` attention each rank would see only its own tokens. Load it with "
            '`attn_implementation="sdpa"`, if it has that.'
        )
    return None


def position_limit(config: "PreTrainedConfig") -> int | None:
    """Return the length from which rotary embeddings depend on the largest position, which most ranks lack."""
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings if "dynamic" in rope.get("rope_type", "") else None
