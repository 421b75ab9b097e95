from typing import Any

from accelerate.utils import bnb
from torch import nn

from accelerate_kt.bnb import loading
from accelerate_kt.patching.patch import Original, activate, around, replace

UNTIL_STORAGE = "Upstream takes `bnb_4bit_quant_storage`."
UNTIL_CPU = "Upstream quantizes on the CPU."

activate("bitsandbytes")

config = replace(
    bnb, "BnbQuantizationConfig", loading.BnbQuantizationConfig, why="Adds the storage type.", until=UNTIL_STORAGE
)


@around(bnb, "replace_with_bnb_layers", why="Hands the storage type to the new layers.", until=UNTIL_STORAGE)
def replace_layers(
    original: Original,
    model: nn.Module,
    bnb_quantization_config: loading.BnbQuantizationConfig,
    *args: Any,
    **kwargs: Any,
) -> nn.Module:
    model = original(model, bnb_quantization_config, *args, **kwargs)
    loading.set_storage(model, bnb_quantization_config)
    return model


@around(bnb, "load_and_quantize_model", why="It asks for a GPU, which bitsandbytes does not need.", until=UNTIL_CPU)
def load_and_quantize_model(original: Original, *args: Any, **kwargs: Any) -> nn.Module:
    return loading.load_and_quantize(original, *args, **kwargs)


@around(bnb, "get_quantized_model_device_map", why="It refuses a model that is all on the CPU.", until=UNTIL_CPU)
def device_map(
    original: Original,
    model: nn.Module,
    bnb_quantization_config: loading.BnbQuantizationConfig,
    device_map: object = None,
    *args: Any,
    **kwargs: Any,
) -> object:
    if loading.stays_on_cpu(device_map):
        return {"": "cpu"}
    return original(model, bnb_quantization_config, device_map, *args, **kwargs)
