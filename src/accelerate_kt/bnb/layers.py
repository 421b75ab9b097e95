"""Preparing bitsandbytes' 4-bit layers for training, and the steps that FSDP2 and ZeRO share to shard them."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accelerate_kt.bnb.find import four_bit_layers
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.patches.instances import FOUR_BIT_FORWARD, FOUR_BIT_MERGE, FOUR_BIT_UNMERGE, FOUR_BIT_WEIGHT_CLASS
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.patch import Original
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.record import record_of, update_record

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

    from accelerate_kt.bnb.find import FourBitLayer


def prepare_4bit_layers(model: nn.Module, is_sharded: bool = False) -> None:
    """Keep 4-bit weights in the layout that gradients can pass through.

    A model that only infers, and is not about to be sharded, keeps bitsandbytes' faster layout.
    """
    if any(type(module).__module__.startswith("bitsandbytes.") for module in model.modules()):
        require(Feature.FOUR_BIT)
    layers = four_bit_layers(model)
    if not layers or not (is_sharded or any(parameter.requires_grad for parameter in model.parameters())):
        return
    for name, layer in layers.items():
        _keep_trainable_layout(name, layer)
    announce_unquantized_experts(model)


def _keep_trainable_layout(name: str, layer: "FourBitLayer") -> None:
    """Stop bitsandbytes from repacking the weight for CPU inference, and undo that if it has happened."""
    import bitsandbytes

    layer.support_avx512bf16_for_cpu = False
    state = getattr(layer.weight, "quant_state", None)
    if state is None or not getattr(state, "packing_format_for_cpu", False):
        return
    if "before_repacking" not in record_of(state):  # which patches/bitsandbytes.py keeps
        raise ValueError(
            f"bitsandbytes has repacked `{name}` for inference, so it can no longer be trained through. Load the "
            "model again, and import accelerate before the first forward pass."
        )
    layer.weight.data, _ = bitsandbytes.nn.modules._convert_weight_packed_for_cpu_inverse(layer.weight.data, state)


def announce_unquantized_experts(model: nn.Module) -> None:
    """Say once that bitsandbytes has left a model's grouped experts unquantized."""
    layers = four_bit_layers(model).values()
    stacks = {name: p for name, p in model.named_parameters() if p.ndim == 3 and "expert" in name and p.itemsize > 1}
    if not layers or not stacks or any(record_of(layer).get("has_announced_unquantized") for layer in layers):
        return
    for layer in layers:
        update_record(layer, has_announced_unquantized=True)
    experts = sum(stack.numel() for stack in stacks.values())
    share = experts / (experts + sum(layer.in_features * layer.out_features for layer in layers))
    name, stack = next(iter(stacks.items()))
    announce(
        f"bitsandbytes quantizes only linear layers, so the experts are not 4-bit: it leaves `{name}` and the like in "
        f"{stack.dtype}. They are {share:.0%} of the weights in this model's linear layers and experts. With KT on, "
        "`kt_expert_weight_format` can store them as int8 or nl4."
    )


def freeze(parameters: list[nn.Parameter]) -> None:
    """Freeze quantized weights and scales. No gradient reaches them, and mixed precision upcasts what is trainable."""
    if any(parameter.requires_grad for parameter in parameters):
        announce("Quantized weights and their scales cannot be trained, so they are now frozen.")
    for parameter in parameters:
        parameter.requires_grad_(False)


def quantize_or_allocate(layers: dict[str, "FourBitLayer"], device: torch.device) -> None:
    """Quantize the weights that are loaded, and allocate those that rank 0 will broadcast. Every rank must call it."""
    for layer in layers.values():
        if not (layer.weight.bnb_quantized or layer.weight.is_meta):
            layer.weight.to(device)  # in place
        layer.quant_state = layer.weight.quant_state
    weights = {name: layer.weight for name, layer in layers.items()}
    specs = Ranks().broadcast({name: (w.is_meta, w.shape, w.dtype) for name, w in weights.items()})
    if missing := [name for name, (is_meta, _, _) in specs.items() if is_meta]:
        raise ValueError(f"Rank 0 has not loaded the weight of `{missing[0]}`. Load the model there before `prepare`.")
    for name, layer in layers.items():
        if layer.weight.is_meta and name in specs:
            _, shape, dtype = specs[name]
            layer.weight = type(layer.weight)(torch.zeros(shape, dtype=dtype, device="cpu"), bnb_quantized=True)


def take_scales_of_rank_0(layer: "FourBitLayer", device: torch.device) -> None:
    """Broadcast rank 0's scales, which belong with the packed bytes that it broadcasts. Every rank must call it."""
    own = {} if layer.quant_state is None else scales_of(layer.quant_state)
    layer.quant_state = state_from(Ranks().broadcast(own), device)


def make_4bit(layer: "FourBitLayer") -> None:
    """Turn the layer's weight, in place, into a `Params4bit` with the layer's scales."""
    from bitsandbytes.nn import Params4bit

    weight, state = layer.weight, layer.quant_state
    FOUR_BIT_WEIGHT_CLASS.install(weight, Params4bit)
    vars(weight).update(
        quant_state=state,
        quant_storage=weight.dtype,
        quant_type=state.quant_type,
        blocksize=state.blocksize,
        compress_statistics=state.nested,
        bnb_quantized=True,
        module=layer,
    )


def scales_of(state: "QuantState") -> dict[str, Tensor]:
    """Return the tensors that bitsandbytes saves beside a packed weight, on the host."""
    return {name: value.detach().cpu() for name, value in state.as_dict(packed=True).items()}


def state_from(scales: dict[str, Tensor], device: torch.device) -> "QuantState":
    """Rebuild a `QuantState` from the result of `scales_of`."""
    from bitsandbytes.functional import QuantState

    return QuantState.from_dict({name: value.clone() for name, value in scales.items()}, device)


def keep_bias_in_place(layer: "FourBitLayer") -> None:
    """Make `forward` cast the bias for each call, and leave the parameter's data for the next all-gather to fill."""
    if layer.bias is not None:
        FOUR_BIT_FORWARD.install(layer, functools.partial(_with_cast_bias, layer, layer.forward))


def _with_cast_bias(layer: "FourBitLayer", forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    bias = layer.bias
    layer._parameters["bias"] = bias.to(layer.compute_dtype or x.dtype)
    try:
        return forward(x)
    finally:
        layer._parameters["bias"] = bias


def merge_through(
    model: nn.Module, gathered: Callable[[nn.Module, "FourBitLayer"], AbstractContextManager[None]]
) -> None:
    """Make PEFT's `merge` and `unmerge` run inside `gathered(adapter, layer)`, so every rank must call them."""
    layers = {id(layer): layer for layer in four_bit_layers(model).values()}
    for adapter in model.modules():
        if (layer := layers.get(id(adapter._modules.get("base_layer")))) is not None:
            context = functools.partial(gathered, adapter, layer)
            for patch in (FOUR_BIT_MERGE, FOUR_BIT_UNMERGE):
                if method := getattr(adapter, patch.name, None):
                    patch.install(adapter, functools.partial(_run_gathered, context, layer, method))


def _run_gathered(
    context: Callable[[], AbstractContextManager[None]],
    layer: "FourBitLayer",
    method: Original,
    *args: Any,
    **kwargs: Any,
) -> None:
    state = layer.quant_state
    with context():
        method(*args, **kwargs)
        # In place, because the backend's own copies of the weight point at this object.
        state.__dict__, layer.quant_state = dict(vars(layer.weight.quant_state)), state
        layer.weight.quant_state = state
