"""The formats in which experts can be stored, by the names that the user and a `quantization_config` give them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from accelerate_kt.quantization.base import CheckpointFormat, Format, Quantizer
from accelerate_kt.quantization.block_fp8 import BlockFp8
from accelerate_kt.quantization.int4 import Int4
from accelerate_kt.quantization.int8 import Int8
from accelerate_kt.quantization.mxfp4 import Mxfp4
from accelerate_kt.quantization.packed_int4 import PackedInt4

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

StorageFormat = torch.dtype | Format

QUANTIZERS: dict[str, Quantizer] = {quantizer.name: quantizer for quantizer in (Int8(), Int4())}
_BY_METHOD: dict[str, Callable[[Mapping[str, Any]], CheckpointFormat]] = {
    "fp8": BlockFp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": PackedInt4,
}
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
    return settings if isinstance(settings, Mapping) else settings.to_dict()


def format_of(settings: Mapping[str, Any]) -> CheckpointFormat:
    """Return the format that a `quantization_config` describes.

    Raises a `ValueError` whose text is a clause, for the caller to say which model it is about.
    """
    if (method := settings.get("quant_method", "")) not in _BY_METHOD:
        raise ValueError(f"its method is `{method}`, and only these can be read: {', '.join(_BY_METHOD)}")
    return _BY_METHOD[method](settings)
