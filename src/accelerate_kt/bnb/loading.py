"""What `BnbQuantizationConfig` and `load_and_quantize_model` gain: a storage type, and running on the CPU."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import utils
from torch import nn

from accelerate_kt.bnb.find import four_bit_layers
from accelerate_kt.bnb.layers import announce_unquantized_experts

_STORAGE = {
    **dict.fromkeys(["uint8"], torch.uint8),
    **dict.fromkeys(["bf16", "bfloat16"], torch.bfloat16),
    **dict.fromkeys(["fp16", "float16"], torch.float16),
    **dict.fromkeys(["fp32", "float32"], torch.float32),
}
_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass
class BnbQuantizationConfig(utils.BnbQuantizationConfig):
    """Upstream's settings, and `bnb_4bit_quant_storage`: the type of the tensors that hold packed 4-bit weights."""

    bnb_4bit_quant_storage: str | torch.dtype = field(
        default="uint8", kw_only=True, metadata={"help": "How 4-bit weights are stored: uint8, bf16, fp16 or fp32."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.bnb_4bit_quant_storage
        if (name := "uint8" if given is None else str(given).removeprefix("torch.")) not in _STORAGE:
            raise ValueError(f"`bnb_4bit_quant_storage` is {given!r}. Choose uint8, bf16, fp16 or fp32.")
        self.bnb_4bit_quant_storage = _STORAGE[name]


def set_storage(model: nn.Module, config: utils.BnbQuantizationConfig) -> None:
    """Set the dtype that will hold the packed weights, on the 4-bit layers that are not quantized yet."""
    storage = getattr(config, "bnb_4bit_quant_storage", torch.uint8)
    for name, layer in four_bit_layers(model).items():
        if layer.weight.bnb_quantized:
            continue
        if (count := layer.in_features * layer.out_features) % (2 * storage.itemsize) and storage.itemsize > 1:
            raise ValueError(
                f"The {count} weights of `{name}` do not fill a whole number of {storage} values. Set "
                "`bnb_4bit_quant_storage` to uint8, or add the layer to `skip_modules`."
            )
        layer.quant_storage = layer.weight.quant_storage = storage


def stays_on_cpu(device_map: object) -> bool:
    """Whether this machine has no accelerator, and the device map lets the whole model be on the CPU."""
    if torch.cuda.is_available() or torch.xpu.is_available():
        return False
    if isinstance(device_map, dict):
        return {str(device) for device in device_map.values()} == {"cpu"}
    return device_map is None or device_map in _AUTOMATIC_MAPS


def load_and_quantize(upstream: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """Call upstream's `load_and_quantize_model`, and finish the job on the CPU where it would ask for a GPU."""
    call = inspect.signature(upstream).bind(*args, **kwargs)
    given = call.arguments
    model, config = given["model"], given["bnb_quantization_config"]
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise ValueError("ZeRO-3 has already partitioned this model. Build and quantize it before the `Accelerator`.")
    if on_cpu := stays_on_cpu(given.get("device_map")):
        given["device_map"] = {"": "cpu"}  # upstream leaves unquantized whatever a longer map puts on the CPU
        if config.load_in_8bit and given.get("weights_location") and next(model.parameters()).is_meta:
            _load_whole(model, given["weights_location"])
    try:
        model = upstream(*call.args, **call.kwargs)
    except RuntimeError as error:
        if not (on_cpu and str(error).startswith("No GPU")):
            raise
        model.to("cpu")  # all that upstream had left to do was the move, which quantizes
    announce_unquantized_experts(model)
    return model


def _load_whole(model: nn.Module, location: str) -> None:
    """Load the unquantized weights on the CPU, since upstream's 8-bit loading passes each through GPU 0."""
    tied = utils.find_tied_parameters(model)
    utils.load_checkpoint_in_model(model, location, {"": "cpu"})
    utils.retie_parameters(model, tied)
