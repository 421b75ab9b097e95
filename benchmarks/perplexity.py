"""Measure Granite's perplexity with its experts in each format, on the language reference that comes with Python."""

import math
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

import granite
from accelerate_kt import KTransformersPlugin, describe

ROWS, LENGTH = 16, 512


def as_fp8(weights):
    """Quantize (experts, rows, columns) weights to block FP8 and back, since Granite is not published in it."""
    blocks = weights.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    scales = blocks.abs().amax((2, 4), keepdim=True).clamp(min=1e-30) / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).view_as(weights)


def as_mxfp4(weights):
    """Quantize (experts, rows, columns) weights to MXFP4 and back."""
    groups, levels = weights.unflatten(2, (-1, 32)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales = (groups.abs().amax(3, keepdim=True).clamp(min=1e-30).log2().floor() - 2).exp2()
    nearest = levels[torch.bucketize((groups / scales).abs(), (levels[1:] + levels[:-1]) / 2)]
    return (nearest * groups.sign() * scales).view_as(weights)


FAKE_QUANTIZED = {"block FP8": (as_fp8, 1 + 4 / 128**2), "MXFP4": (as_mxfp4, 1 / 2 + 1 / 32)}


@torch.no_grad()
def measure(weight_format, batches):
    rounding, size = FAKE_QUANTIZED.get(weight_format, (None, None))
    accelerator = Accelerator(
        cpu=True, kt_config=KTransformersPlugin(True, {"kt_expert_weight_format": None if rounding else weight_format})
    )
    model = AutoModelForCausalLM.from_pretrained(granite.MODEL, dtype="float32").requires_grad_(False)
    experts = [parameter for name, parameter in model.named_parameters() if ".experts." in name]
    for parameter in experts if rounding else ():
        parameter.copy_(rounding(parameter))
    model = accelerator.prepare(model)
    loss = sum(model(input_ids=ids, labels=ids).loss.item() for ids in batches) / len(batches)
    size = size or describe(model).host_bytes / sum(parameter.numel() for parameter in experts)
    accelerator.free_memory()
    return size, math.exp(loss)


if __name__ == "__main__":
    texts = sorted(set(topics.values()), key=len)[-ROWS:]
    batches = torch.tensor([ids[:LENGTH] for ids in AutoTokenizer.from_pretrained(granite.MODEL)(texts).input_ids])
    print("| Format | Bytes for a weight | Perplexity | Change |\n|---|---|---|---|")
    first = None
    for name in ("bf16", "int8", "nl4", "int4", *FAKE_QUANTIZED):
        size, perplexity = measure(name, batches.split(2))
        first = first or perplexity
        print(f"| {name} | {size:.3f} | {perplexity:.3f} | {perplexity / first - 1:+.1%} |", flush=True)
