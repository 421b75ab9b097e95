"""What `prepare` does to 4-bit layers under every backend, and what FSDP2 and ZeRO both need of them.

PEFT's `merge` and `unmerge` for sharded 4-bit layers. PEFT needs a whole weight, and puts a new one in its place.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from accelerate_kt.bnb.find import four_bit_layers
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.patches.bitsandbytes import keep_trainable_layout
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.utils.log import announce


def prepare_4bit_layers(model: nn.Module, is_sharded: bool = False) -> None:
    """A model that only infers, and is not about to be sharded, keeps bitsandbytes' faster layout."""
    if any(type(module).__module__.startswith("bitsandbytes.") for module in model.modules()):
        require(Feature.FOUR_BIT)
    layers = four_bit_layers(model)
    if not layers or not (is_sharded or any(parameter.requires_grad for parameter in model.parameters())):
        return
    for name, layer in layers.items():
        keep_trainable_layout(name, layer)
    announce_unquantized_experts(model)


def announce_unquantized_experts(model: nn.Module) -> None:
    layers = four_bit_layers(model).values()
    stacks = {name: p for name, p in model.named_parameters() if p.ndim == 3 and "expert" in name and p.itemsize > 1}
    if not layers or not stacks or any(hasattr(layer, "_kt_has_announced") for layer in layers):
        return
    for layer in layers:
        layer._kt_has_announced = True
    experts = sum(stack.numel() for stack in stacks.values())
    share = experts / (experts + sum(layer.in_features * layer.out_features for layer in layers))
    name, stack = next(iter(stacks.items()))
    announce(
        f"bitsandbytes quantizes only linear layers, so the experts are not 4-bit: it leaves `{name}` and the like in "
        f"{stack.dtype}. They are {share:.0%} of the weights in this model's linear layers and experts. With KT on, "
        "`kt_expert_weight_format` can store them as int8 or int4."
    )


def freeze(parameters: list[nn.Parameter]) -> None:
    """Mixed precision widens whatever is trainable, and no gradient reaches these."""
    if any(parameter.requires_grad for parameter in parameters):
        announce("Quantized weights and their scales cannot be trained, so they are now frozen.")
    for parameter in parameters:
        parameter.requires_grad_(False)


def quantize_or_allocate(layers: dict[str, Any], device: torch.device) -> None:
    """Pack the weights that are not packed yet. A rank that has loaded none gets room for rank 0's. Collective."""
    for layer in layers.values():
        if not (layer.weight.bnb_quantized or layer.weight.is_meta):
            layer.weight.to(device)  # in place
        layer.quant_state = layer.weight.quant_state
    weights = {name: layer.weight for name, layer in layers.items()}
    forms: dict[str, Any] = Ranks().broadcast(
        {name: None if w.is_meta else (w.shape, w.dtype) for name, w in weights.items()}
    )
    if missing := [name for name, form in forms.items() if form is None]:
        raise ValueError(f"Rank 0 has not loaded the weight of `{missing[0]}`. Load the model there before `prepare`.")
    for name, layer in layers.items():
        if layer.weight.is_meta and name in forms:
            shape, dtype = forms[name]
            layer.weight = type(layer.weight)(torch.zeros(shape, dtype=dtype, device="cpu"), bnb_quantized=True)


def take_scales_of_rank_0(layer: Any, device: torch.device) -> None:
    """The backend broadcasts the bytes, and they mean nothing beside other scales. Collective."""
    own: Any = None if layer.quant_state is None else scales_of(layer.quant_state)
    layer.quant_state = state_from(Ranks().broadcast(own), device)


def make_4bit(layer: Any) -> None:
    """Turn the layer's weight, in place, into a `Params4bit` with the layer's scales."""
    from bitsandbytes.nn import Params4bit

    weight, state = layer.weight, layer.quant_state
    weight.__class__ = Params4bit
    vars(weight).update(
        quant_state=state,
        quant_storage=weight.dtype,
        quant_type=state.quant_type,
        blocksize=state.blocksize,
        compress_statistics=state.nested,
        bnb_quantized=True,
        module=layer,
    )


def scales_of(state: Any) -> dict[str, Tensor]:
    """What bitsandbytes saves beside a packed weight, under the weight's own key."""
    return {name: value.detach().cpu() for name, value in state.as_dict(packed=True).items()}


def state_from(scales: dict[str, Tensor], device: torch.device) -> Any:
    from bitsandbytes.functional import QuantState

    return QuantState.from_dict({name: value.clone() for name, value in scales.items()}, device)


def keep_bias_in_place(layer: Any) -> None:
    """bitsandbytes swaps the data of a bias for a copy in its compute type, which no later gather would refresh."""
    if layer.bias is not None:
        layer.forward = functools.partial(_with_cast_bias, layer, layer.forward)


def _with_cast_bias(layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    bias = layer.bias
    layer._parameters["bias"] = bias.to(layer.compute_dtype or x.dtype)
    try:
        return forward(x)
    finally:
        layer._parameters["bias"] = bias


Gathered = Callable[[nn.Module, Any], AbstractContextManager[None]]


def merge_through(model: nn.Module, gathered: Gathered) -> None:
    """Run each merge inside `gathered(adapter, layer)`, which makes it collective."""
    layers = set(four_bit_layers(model).values())
    for adapter in model.modules():
        if (layer := adapter._modules.get("base_layer")) in layers:
            for name in ("merge", "unmerge"):
                if hasattr(adapter, name):
                    context = functools.partial(gathered, adapter, layer)
                    vars(adapter)[name] = functools.partial(_run, context, layer, getattr(adapter, name))


def _run(context: Callable[[], Any], layer: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    state = layer.quant_state
    with context():
        method(*args, **kwargs)
        # In place, because the backend's own copies of the weight point at this object.
        state.__dict__, layer.quant_state = dict(vars(layer.weight.quant_state)), state
        layer.weight.quant_state = state
