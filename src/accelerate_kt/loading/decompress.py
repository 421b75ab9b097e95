"""Reading the compressed-tensors schemes that the engine cannot keep packed, with that library's own decoder.

Transformers would decode all experts at once, and without their zero points.
"""

import importlib.util
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accelerate_kt.quantization.registry import Settings

if TYPE_CHECKING:
    from accelerate_kt.loading.files import StoredTensor, Tensors

_PARTS = ("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_global_scale", "weight_shape")
_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point")


def decompressed(tensors: "Tensors", settings: Settings, dtype: torch.dtype) -> "Tensors":
    """Replace the tensors of each quantized weight with one, which is read as `dtype`.

    Raises a `ValueError` whose text is a clause, as `formats_of` does.
    """
    if importlib.util.find_spec("compressed_tensors") is None:
        raise ValueError("its scheme can only be dequantized, which needs `pip install compressed-tensors`")
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.compressors import BaseCompressor

    config = QuantizationConfig.model_validate({name: settings.get(name) for name in ("config_groups", "format")})
    result = dict(tensors)
    for module in [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        parts = {part: result.pop(key) for part in _PARTS if (key := f"{module}.{part}") in result}
        for part in _OF_ACTIVATIONS:
            result.pop(f"{module}.{part}", None)
        scheme = _scheme_of(module, list(config.config_groups.values()))
        compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
        read = partial(_read, compressor, scheme, parts, dtype)
        result[f"{module}.weight"] = parts["weight_scale"]._replace(shape=_shape(parts), dtype=dtype, read=read)
    return result


def _scheme_of(module: str, schemes: list[Any]) -> Any:
    """Return the scheme that targets a module by its name, or else by its class."""
    from compressed_tensors.utils import match_name

    by_name = [scheme for scheme in schemes if any(match_name(module, target) for target in scheme.targets)]
    found = by_name or [scheme for scheme in schemes if "Linear" in scheme.targets]
    if not found or any(scheme.weights != found[0].weights for scheme in found):
        raise ValueError(f"its `config_groups` do not give `{module}` one scheme")
    return found[0]


def _shape(parts: Mapping[str, "StoredTensor"]) -> torch.Size:
    if "weight_packed" not in parts:
        return parts["weight"].shape
    if "weight_shape" in parts:
        return torch.Size(parts["weight_shape"].read().tolist())
    *rows, pairs = parts["weight_packed"].shape  # of four-bit floats
    return torch.Size([*rows, 2 * pairs])


def _read(compressor: Any, scheme: object, parts: Mapping[str, "StoredTensor"], dtype: torch.dtype) -> Tensor:
    with torch.device("cpu"):
        return compressor.decompress({name: part.read() for name, part in parts.items()}, scheme)["weight"].to(dtype)
