"""Quantized weights under DeepSpeed's ZeRO."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from accelerate_kt.bnb.find import four_bit_layers, quantized_tensors
from accelerate_kt.bnb.layers import (
    keep_bias_in_place,
    make_4bit,
    merge_through,
    prepare_4bit_layers,
    quantize_or_allocate,
    take_scales_of_rank_0,
)
from accelerate_kt.bnb.state_dict import keep_scales_in_state_dict
from accelerate_kt.patching.patch import activate
from accelerate_kt.utils.record import record_of, update_record

if TYPE_CHECKING:
    from accelerate import Accelerator

    from accelerate_kt.bnb.find import FourBitLayer

# Each of these does arithmetic on a weight as it stores or sends it.
_LOSSY = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "stage3_use_all_reduce_for_fetch_params")


def prepare_for_zero(accelerator: "Accelerator", objects: Sequence[object]) -> None:
    """Make the quantized models among `objects` safe for DeepSpeed to partition. Every rank must call it."""
    for model in objects:
        if not isinstance(model, nn.Module):
            continue
        # The mark is on the layers, because the model may get another engine later, and be wrapped by then.
        layers = [layer for layer, _ in quantized_tensors(model)]
        if not all(record_of(layer).get("is_ready_for_zero") for layer in layers):
            _require_exact_storage(accelerator.deepspeed_plugin.deepspeed_config, model)
            _prepare_layers(accelerator, model)
            for layer in layers:
                update_record(layer, is_ready_for_zero=True)


def _require_exact_storage(config: dict[str, Any], model: nn.Module) -> None:
    """Refuse the ZeRO-3 settings, and the order of steps, that would corrupt quantized weights."""
    zero = config.get("zero_optimization", {})
    if zero.get("stage") != 3:
        return
    if lossy := [name for name in _LOSSY if zero.get(name)]:
        raise ValueError(f"DeepSpeed's `{lossy[0]}` would change the bytes of quantized weights. Switch it off.")
    if zero.get("offload_param", {}).get("device") == "nvme":
        raise ValueError("DeepSpeed's NVMe offload would cast quantized weights. Set `offload_param.device` to `cpu`.")
    if any(hasattr(layer.weight, "ds_id") or not layer.weight.numel() for layer in four_bit_layers(model).values()):
        raise ValueError(
            "ZeRO-3 partitioned this model before it was quantized. Load it with a `quantization_config`, or build it "
            "before the `Accelerator` and outside `deepspeed.zero.Init`."
        )


def _prepare_layers(accelerator: "Accelerator", model: nn.Module) -> None:
    activate("deepspeed")
    activate("transformers.quantized")
    activate("peft")
    prepare_4bit_layers(model, is_sharded=True)
    if not dist.is_initialized():
        return
    layers = four_bit_layers(model)
    quantize_or_allocate(layers, accelerator.device)
    for layer in layers.values():
        take_scales_of_rank_0(layer, accelerator.device)
        make_4bit(layer)
        keep_bias_in_place(layer)
    keep_scales_in_state_dict(model, layers.values())
    if accelerator.deepspeed_plugin.deepspeed_config.get("zero_optimization", {}).get("stage") == 3:
        merge_through(model, _gathered)


@contextmanager
def _gathered(adapter: nn.Module, layer: "FourBitLayer") -> Iterator[None]:
    """Gather the parameters of one PEFT layer, and write its 4-bit weight back into the partitions afterward."""
    import deepspeed

    weight = layer.weight
    with deepspeed.zero.GatheredParameters(list(adapter.parameters()), modifier_rank=0):
        try:
            yield
            weight.data.copy_(layer.weight.data)
        finally:
            layer.weight = weight
            weight.bnb_quantized = True  # PEFT clears it on the weight that it replaces
