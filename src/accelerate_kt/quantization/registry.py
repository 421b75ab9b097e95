"""The formats in which experts can be stored, by the names that the user and a `quantization_config` give them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from accelerate_kt.quantization.base import CheckpointFormat, Format, Quantizer, require_settings
from accelerate_kt.quantization.fp4 import CompressedNvfp4, GptOssMxfp4, ModelOptNvfp4, Mxfp4
from accelerate_kt.quantization.fp8 import Fp8
from accelerate_kt.quantization.int4 import Int4
from accelerate_kt.quantization.int8 import Int8
from accelerate_kt.quantization.nl4 import Nl4
from accelerate_kt.quantization.packed_int4 import PackedInt4

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

StorageFormat = torch.dtype | Format
Settings = Mapping[str, Any]  # a `quantization_config`

QUANTIZERS: dict[str, Quantizer] = {quantizer.name: quantizer for quantizer in (Int8(), Int4(), Nl4())}
# kt-kernel's names for checkpoints that are quantized already. The engine keeps those as they are anyway.
_AS_IN_CHECKPOINT = ("fp8", "mxfp4", "rawint4")
_DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}


def requested_format(name: str | None) -> StorageFormat | None:
    """Return the format that `kt_expert_weight_format` names, or None to keep experts as their checkpoint has them."""
    formats: dict[str, StorageFormat] = {"bf16": torch.bfloat16, **QUANTIZERS}
    if name is None or (name := name.strip().lower()) in _AS_IN_CHECKPOINT:
        return None
    if name not in formats:
        raise ValueError(
            f"`kt_expert_weight_format` is {name!r}, but must be one of {', '.join(formats)}. Leave it out to keep "
            "experts as their checkpoint has them."
        )
    return formats[name]


def format_name(format: StorageFormat) -> str:
    """Return the name that the user sees, such as `bf16` or `int4`."""
    return format.name if isinstance(format, Format) else _DTYPE_NAMES[format]


def bytes_per_weight(format: StorageFormat) -> float:
    """Return the memory that one value takes, with its share of the scales."""
    return format.bytes_per_weight if isinstance(format, Format) else format.itemsize


def quantization_of(config: "PreTrainedConfig") -> Mapping[str, Any]:
    """Return a model's `quantization_config` as a mapping, or an empty one. It may be in the text part."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    settings: Any = next(filter(None, found), {})
    settings = settings if isinstance(settings, Mapping) else settings.to_dict()
    return settings and {"expert_dtype": getattr(config, "expert_dtype", None), **settings}  # DeepSeek-V4's


def formats_of(settings: Settings) -> list[CheckpointFormat]:
    """Return the formats that a checkpoint with this `quantization_config` may hold, that of its experts first.

    Raises a `ValueError` whose text is a clause, for the caller to say which model it is about.
    """
    if (method := settings.get("quant_method", "modelopt" if "quant_algo" in settings else "")) not in _BY_METHOD:
        raise ValueError(f"its method is `{method}`, and only these can be read: {', '.join(_BY_METHOD)}")
    return _BY_METHOD[method](settings)


def needs_decompressing(settings: Settings) -> bool:
    """Whether this is a scheme of compressed-tensors that has no format here, but whose weights it can dequantize."""
    is_plain = not (settings.get("sparsity_config") or settings.get("transform_config"))
    if settings.get("quant_method") != "compressed-tensors" or not settings.get("config_groups") or not is_plain:
        return False
    try:
        formats_of(settings)
    except ValueError:
        return True
    return False


def _fine_grained(settings: Settings) -> list[CheckpointFormat]:
    is_mx = settings["quant_method"] == "mxfp8"
    block = settings.get("weight_block_size", (1, 32) if is_mx else (128, 128))  # as Transformers assumes
    formats = [Fp8(block, scale_bytes=1 if is_mx or settings.get("scale_fmt") == "ue8m0" else 4), Mxfp4()]
    return formats[::-1] if settings.get("expert_dtype") == "fp4" else formats


def _modelopt(settings: Settings) -> list[CheckpointFormat]:
    require_settings(settings, quant_algo=("NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"))
    return [ModelOptNvfp4(), Fp8()] if settings["quant_algo"] == "NVFP4" else [Fp8(), ModelOptNvfp4()]


def _compressed_tensors(settings: Settings) -> list[CheckpointFormat]:
    require_settings(settings, sparsity_config=(None,), transform_config=(None,))
    schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
    for scheme in schemes:
        # These orders leave the columns where they are.
        require_settings(scheme, symmetric=(True,), actorder=(None, "weight", "static"))
    kinds = {
        (s.get("type"), s.get("num_bits"), s.get("group_size"), *(s.get("block_structure") or ())) for s in schemes
    }
    if len(kinds) != 1:
        raise ValueError("its `config_groups` do not quantize all weights in one way")
    match settings.get("format"), *kinds.pop():
        case "pack-quantized", "int", 4, group_size:
            require_settings(schemes[0], strategy=("group", "channel"))
            return [PackedInt4(group_size if schemes[0]["strategy"] == "group" else None)]
        case "float-quantized" | "naive-quantized" | "mxfp8-quantized" as name, "float", 8, group_size, *block:
            block = [1, schemes[0]["group_size"]] if schemes[0].get("strategy") == "group" else block
            return [Fp8([size for size in block if size], scale_bytes=1 if name == "mxfp8-quantized" else 4)]
        case "nvfp4-pack-quantized", "float", 4, 16:
            return [CompressedNvfp4()]
        case "mxfp4-pack-quantized", "float", 4, 32:
            return [Mxfp4()]
    kind, bits = schemes[0].get("type"), schemes[0].get("num_bits")
    raise ValueError(f"its `format` is {settings.get('format')!r}, with weights of `type` {kind} and `num_bits` {bits}")


_BY_METHOD: dict[str, Callable[[Settings], list[CheckpointFormat]]] = {
    "fp8": _fine_grained,
    "mxfp8": _fine_grained,
    "mxfp4": lambda _: [GptOssMxfp4()],
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
