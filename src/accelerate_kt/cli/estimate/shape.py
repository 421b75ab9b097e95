"""Measuring a model from its configuration alone. No weights are read."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from accelerate_kt.loading.hub import MODELOPT_CONFIG, config_file, config_in, meta_models
from accelerate_kt.moe.layers.base import ExpertLayer, Slot
from accelerate_kt.moe.layers.find import find_layers
from accelerate_kt.moe.trainable import numbered
from accelerate_kt.quantization.base import Format
from accelerate_kt.quantization.registry import formats_of, needs_decompressing, quantization_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_TOP_K = ("top_k", "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


@dataclass(frozen=True)
class Weights:
    """The number of values in a set of parameters."""

    count: int
    largest: int  # in one tensor
    lora: int  # in adapters of rank 1


@dataclass(frozen=True)
class Experts:
    """The routed experts of one transformer layer."""

    count: int
    top_k: int
    weights: Weights
    gate_up_size: int  # of one expert. That projection's output is saved for the backward pass.
    number: int  # as in `kt_trainable_experts`


@dataclass(frozen=True)
class Block:
    """One transformer layer. The four counts after `weights` are of the values that it saves for each token."""

    weights: int  # without its experts
    outputs: int  # of linear layers: what attention and activation functions keep
    inputs: int  # of linear layers, kept only if they train
    adapted: int  # the same with adapters, each of which keeps its own copy
    normed: int  # inputs of norms
    experts: Experts | None


@dataclass(frozen=True)
class Shape:
    """The sizes of a model that decide its memory, counted in values, not bytes."""

    blocks: Sequence[Block]
    dense: Weights
    pinned: int  # values of room that the dense part takes in pinned memory, whose blocks are powers of two
    hidden_size: int
    vocab_size: int
    saved_as: torch.dtype
    quantized_as: Format | None
    has_fused_attention: bool  # the only kind whose activations follow from the widths

    @property
    def experts(self) -> list[Experts]:
        return [block.experts for block in self.blocks if block.experts]


def read_config(model: str) -> "PreTrainedConfig":
    """Read a model's `config.json`, given the file, its folder or a name on the Hub."""
    config = config_in(file := config_file(model))
    if (modelopt := file.with_name(MODELOPT_CONFIG)).exists() and not quantization_of(config):
        config.quantization_config = json.loads(modelopt.read_bytes()).get("quantization")
    return config


def build(config: "PreTrainedConfig") -> "PreTrainedModel":
    """Build the model on the meta device."""
    model: Any = next(meta_models(config), None)
    if model is None:
        raise ValueError(f"Transformers cannot build this {config.model_type}: it is no causal language model.")
    return model


def shape_of(model: "PreTrainedModel") -> Shape:
    """Measure a model, which may be on the meta device."""
    quantized_as, layers = _quantization(model.config), find_layers(model, None, probes_all=False)
    if not layers:
        raise ValueError(f"{type(model).__name__} has no routed experts that can stay in host memory.")
    config = model.config.get_text_config()
    hosted = {slot.parameter for layer in layers for slot in layer.slots()}
    stacks = dict.fromkeys(_stack_around(layer, model) for layer in layers)
    blocks = [block for stack in stacks for block in stack]
    dense = [parameter.numel() for parameter in model.parameters() if parameter not in hosted]
    linears = [linear for block in blocks for linear in _linears(block, hosted)]
    # Mamba and linear attention both begin with a convolution.
    is_recurrent = any(isinstance(module, nn.Conv1d) for block in blocks for module in block.modules())
    return Shape(
        blocks=[_block(block, layers, hosted, config) for block in blocks],
        dense=Weights(sum(dense), max(dense), sum(linear.in_features + linear.out_features for linear in linears)),
        pinned=sum(1 << (size - 1).bit_length() for size in dense),
        hidden_size=config.hidden_size,
        vocab_size=getattr(config, "vocab_size", 0),
        saved_as=next((c.dtype for c in (model.config, config) if isinstance(c.dtype, torch.dtype)), torch.float32),
        quantized_as=quantized_as,
        has_fused_attention=config._attn_implementation != "eager" and not is_recurrent,
    )


def _quantization(config: "PreTrainedConfig") -> Format | None:
    try:
        settings = quantization_of(config)
        return formats_of(settings)[0] if settings and not needs_decompressing(settings) else None
    except ValueError as error:
        raise ValueError(f"This model is quantized in a way that host experts cannot load: {error}.") from None


def _stack_around(layer: ExpertLayer, model: nn.Module) -> nn.ModuleList:
    """Return the outermost `ModuleList` around the layer. Parts beside it, such as a vision tower, see no tokens."""
    path = layer.name.split(".")
    ancestors = (model.get_submodule(".".join(path[:end])) for end in range(1, len(path) + 1))
    return next((module for module in ancestors if isinstance(module, nn.ModuleList)), nn.ModuleList([model]))


def _linears(block: nn.Module, hosted: set[nn.Parameter]) -> list[nn.Linear]:
    return [module for module in block.modules() if isinstance(module, nn.Linear) and module.weight not in hosted]


def _block(
    block: nn.Module, layers: Sequence[ExpertLayer], hosted: set[nn.Parameter], config: "PreTrainedConfig"
) -> Block:
    modules, linears, width = set(block.modules()), _linears(block, hosted), config.hidden_size
    own = [layer for layer in layers if layer.module in modules]
    numbers = {layer: number for number, layer in numbered(list(layers)).items()}
    return Block(
        weights=sum(parameter.numel() for parameter in block.parameters() if parameter not in hosted),
        # A projection back to the model's width only feeds a sum. What comes before it is as wide as its input.
        outputs=sum(linear.in_features if linear.out_features == width else linear.out_features for linear in linears),
        # The projections that read the model's width share their inputs: one for attention, one for the MLP.
        inputs=2 * width + sum(linear.in_features for linear in linears if linear.in_features != width),
        adapted=sum(linear.in_features for linear in linears),
        normed=sum(_normed(block, config)),
        experts=_experts(own, block, config, numbers[own[0]]) if own else None,
    )


def _normed(block: nn.Module, config: "PreTrainedConfig") -> Iterable[int]:
    """Yield how many values of a token pass through each of the block's norms."""
    for name, module in block.named_modules():
        if "Norm" in type(module).__name__:
            width = next((parameter.numel() for parameter in module.parameters()), config.hidden_size)
            owner, _, own_name = name.rpartition(".")
            # A norm on queries or keys has one head's weights, and runs on every head.
            projection = getattr(block.get_submodule(owner), f"{own_name.partition('_')[0]}_proj", None)
            yield getattr(projection, "out_features", width)


def _experts(layers: Sequence[ExpertLayer], block: nn.Module, config: "PreTrainedConfig", number: int) -> Experts:
    count = sum(layer.num_experts for layer in layers)
    slots = [slot for layer in layers for slot in layer.slots()]
    sizes = [slot.parameter.numel() for slot in slots]
    matrices = [slot for slot in slots if not slot.name.endswith("bias")]
    candidates = (getattr(holder, name, None) for holder in (*block.modules(), config) for name in _TOP_K)
    return Experts(
        count=count,
        top_k=next((value for value in candidates if isinstance(value, int)), 1),
        weights=Weights(sum(sizes), max(sizes), sum(map(_lora_size, matrices))),
        gate_up_size=sum(slot.parameter.numel() for slot in matrices if "down" not in slot.name)
        // (count * config.hidden_size),
        number=number,
    )


def _lora_size(slot: Slot) -> int:
    *experts, rows, columns = slot.parameter.shape
    return (experts[0] if experts else 1) * (rows + columns)
