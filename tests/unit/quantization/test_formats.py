"""Each format's dequantization against its publisher's own code."""

import math

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from accelerate_kt.quantization.registry import format_of
from helpers.formats import fp8_settings, int4_scheme, int4_settings, to_int4

SEEDS = range(5)


def sizes(seed, count):
    torch.manual_seed(seed)
    return torch.randint(1, 6, (count,)).tolist()


def dequantized(settings, *stored):
    format = format_of(settings)
    result = format.view(*stored).dequantize(torch.bfloat16)
    assert (result.shape, result.dtype) == (tuple(format.shape(stored[0].shape)), torch.bfloat16)
    return result


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float16])
def test_block_fp8_matches_transformers(seed, scale_type):
    experts, down, across, height, width = sizes(seed, 5)
    stack = [experts] * (seed % 2)
    weight = (torch.randn(*stack, down * 4 * height, across * 4 * width) * 50).to(torch.float8_e4m3fn)
    scales = torch.rand(*stack, down, across).to(scale_type)
    wanted = Fp8Dequantize(None)._dequantize_one(weight, scales, torch.bfloat16)
    settings = fp8_settings(4 * height, 4 * width)
    assert torch.equal(dequantized(settings, weight, scales), wanted)
    # Blocks at the edge may be partial.
    assert torch.equal(dequantized(settings, weight[..., :-3, :-1], scales), wanted[..., :-3, :-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_mxfp4_matches_transformers(seed):
    experts, outputs, groups = sizes(seed, 3)
    blocks = torch.randint(256, (experts, 7 * outputs, groups, 16), dtype=torch.uint8)
    scales = torch.randint(100, 150, blocks.shape[:-1], dtype=torch.uint8)
    assert torch.equal(
        dequantized({"quant_method": "mxfp4"}, blocks, scales), convert_moe_packed_tensors(blocks, scales)
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("group_size", [8, 32, None])
def test_int4_matches_compressed_tensors(seed, group_size):
    rows, groups = sizes(seed, 2)
    stored = to_int4(torch.randn(3 * rows, 32 * groups).bfloat16(), group_size)
    wanted = PackedQuantizationCompressor.decompress(stored, int4_scheme(group_size))["weight"]
    parts = (stored[f"weight_{part}"] for part in ("packed", "scale", "shape"))
    assert torch.equal(dequantized(int4_settings(group_size), *parts), wanted)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "fp8"}, "weight_block_size"),
        (fp8_settings(4, 4) | {"activation_scheme": "static"}, "activation_scheme"),
        (int4_settings(8, symmetric=False), "symmetric"),
        (int4_settings(8, num_bits=8), "num_bits"),
        (int4_settings(8, actorder="group"), "actorder"),
        (int4_settings(8) | {"format": "nvfp4-pack-quantized"}, "format"),
        (int4_settings(8) | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_other_settings_are_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        format_of(settings)


def test_scales_that_do_not_fit_are_refused():
    weight = torch.zeros(8, 12).to(torch.float8_e4m3fn)
    for scales in (torch.ones(2, 2), torch.ones(2, math.ceil(12 / 4), dtype=torch.uint8)):
        with pytest.raises(ValueError, match="its scales"):
            format_of(fp8_settings(4, 4)).view(weight, scales)
