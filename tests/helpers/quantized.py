"""Tiny models with real bitsandbytes layers."""

import dataclasses
from unittest import mock

import bitsandbytes as bnb
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations import finegrained_fp8

from helpers.models import VOCAB, WIDTH, build, lora_config
from helpers.training import assert_matches, batch, relative_error, train_plain

UINT8, BF16, FP16, FP32 = torch.uint8, torch.bfloat16, torch.float16, torch.float32
PRECISIONS = {"no": FP32, "bf16": BF16, "fp16": FP16}


def to_4bit(model, storage=UINT8, quant_type="nf4", double=False, compute=FP32):
    """In place, and before LoRA is added: every linear layer but the head, the routers and the routed experts."""
    for name, old in list(model.named_modules()):
        if type(old) is nn.Linear and not any(part in name for part in ("head", "router", "expert_gate", ".experts.")):
            new = bnb.nn.Linear4bit(old.in_features, old.out_features, False, compute, double, quant_type, storage)
            new.weight.data, new.bias = old.weight.data, old.bias
            new.support_avx512bf16_for_cpu = False  # that layout needs layers wider than these
            model.set_submodule(name, new.to("cpu"))
    model.is_loaded_in_4bit = True  # PEFT asks
    return model


def build_4bit(kind="dense", mode="lora", storage=UINT8, quant_type="nf4", double=False, compute=FP32, **options):
    """`build` with a 4-bit dense part."""
    model = to_4bit(
        build(kind, "frozen" if mode == "frozen" else "full", **options), storage, quant_type, double, compute
    )
    return get_peft_model(model, lora_config(kind)) if mode == "lora" else model


def save_base(folder):
    """A checkpoint for `load_4bit`, with biases."""
    config = build("dense").config
    config.attention_bias, config.tie_word_embeddings = True, False
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    return folder


def load_4bit(folder, storage=UINT8, quant_type="nf4", double=False, compute=FP32, dtype=FP32):
    """As users load one."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_storage=storage,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype=compute,
    )
    return without_repacking(AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype))


def without_repacking(model):
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model


def load_qlora(folder, seed=0, vocabulary=None, bias="none", **options):
    model = load_4bit(folder, **options)
    torch.manual_seed(seed)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    trained = ["embed_tokens", "lm_head"] if vocabulary else None
    lora = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, modules_to_save=trained, bias=bias)
    return get_peft_model(model, lora)


def as_bytes(state):
    """The packed weights and their scales. Packed bytes often read as NaN."""
    packed = tuple(name.removesuffix(".absmax") for name in state if name.endswith("weight.absmax"))
    assert packed
    return {
        n: (v.dtype, v.shape, v.contiguous().view(UINT8).flatten().tolist())
        for n, v in state.items()
        if n.startswith(packed)
    }


def numbers(state):
    """Everything else."""
    packed = as_bytes(state)
    return {name: value for name, value in state.items() if name not in packed}


def assert_4bit_matches(records, expected, exact=True):
    """`assert_matches` for a model with 4-bit layers. Rounding to 16 bits is allowed, but never in those layers."""
    assert as_bytes(records[0].weights) == as_bytes(expected.weights)
    first, expected = (dataclasses.replace(r, weights=numbers(r.weights)) for r in (records[0], expected))
    if exact:
        return assert_matches([first, *records[1:]], expected)
    torch.testing.assert_close(first.losses[:2], expected.losses[:2], rtol=0.01, atol=0)
    torch.testing.assert_close(first.losses, expected.losses, rtol=0.02, atol=0)  # each Adam step amplifies rounding
    assert first.grads.keys() == expected.grads.keys()
    assert relative_error(first.grads, expected.grads) < 0.1
    assert relative_error(first.weights, expected.weights) < 0.02


def pretend_avx512_bf16(model):
    """bitsandbytes then repacks for real. Only the kernel that reads the new layout needs those instructions."""
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = True
    return model


def logits_of(model):
    model.eval()
    with torch.no_grad():
        return model(input_ids=batch(9)).logits


class Fp8Model(nn.Module):
    """Transformers' own `FP8Linear`, between two layers that train."""

    _no_split_modules = ("FP8Linear",)

    def __init__(self, seed=0, block_size=(8, 8)):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.fp8 = finegrained_fp8.FP8Linear(WIDTH, WIDTH, block_size)
        self.fp8.weight.data = (torch.randn(WIDTH, WIDTH) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        self.fp8.weight_scale_inv.data = (1 + torch.rand_like(self.fp8.weight_scale_inv)) / 500

    def forward(self, input_ids, labels):
        with mock.patch.object(finegrained_fp8, "fp8_linear", _fp8_linear_on_cpu):
            logits = self.head(self.fp8(self.embed(input_ids))).float()
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def _fp8_linear_on_cpu(x, weight, scales, block_size, *_):
    """Stands in for the Triton kernel."""
    assert (weight.dtype, scales.dtype) == (torch.float8_e4m3fn, FP32)
    return x @ finegrained_fp8._dequantize_fp8_weight(weight, scales, block_size, FP32).to(x.dtype).T


def upcast(record):
    """Pickle cannot carry FP8 tensors between processes."""
    return dataclasses.replace(record, weights={n: (value.dtype, value.float()) for n, value in record.weights.items()})


def assert_fp8_matches(record, **options):
    model = Fp8Model(**options)
    model.fp8.requires_grad_(False)
    expected = train_plain(model)
    assert relative_error(record.grads, expected.grads) < 0.05
    for name, value in model.fp8.state_dict(prefix="fp8.").items():
        assert record.weights[name][0] == value.dtype
        assert torch.equal(record.weights[name][1], value.float())
