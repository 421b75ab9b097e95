"""The format that a model's `quantization_config` or the user names."""

from collections.abc import Callable, Mapping
from typing import Any

from accelerate_kt.quantization.base import CheckpointFormat, Quantizer
from accelerate_kt.quantization.block_fp8 import BlockFp8
from accelerate_kt.quantization.int4 import Int4
from accelerate_kt.quantization.int8 import Int8
from accelerate_kt.quantization.mxfp4 import Mxfp4
from accelerate_kt.quantization.packed_int4 import PackedInt4

ENCODABLE: dict[str, Quantizer] = {kind.name: kind for kind in (Int8(), Int4())}
_BY_METHOD: dict[str, Callable[[Mapping[str, Any]], CheckpointFormat]] = {
    "fp8": BlockFp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": PackedInt4,
}


def format_of(settings: Mapping[str, Any]) -> CheckpointFormat:
    """Raises a `ValueError` whose text is a clause, for the caller to say which model it is about."""
    if (method := settings.get("quant_method", "")) not in _BY_METHOD:
        raise ValueError(f"its method is `{method}`, and only these can be read: {', '.join(_BY_METHOD)}")
    return _BY_METHOD[method](settings)


def quantization_of(config: Any) -> Mapping[str, Any]:
    """Of a Transformers configuration. A multimodal model's may be in its text part."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    settings: Any = next(filter(None, found), {})
    return settings if isinstance(settings, Mapping) else settings.to_dict()
