"""Each format's dequantization against its publisher's own code."""

import math

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from accelerate_kt.quantization.registry import QUANTIZERS, formats_of
from helpers.formats import fp8_settings, int4_scheme, int4_settings, to_int4
from helpers.gemm import FORMATS, random_stack

SEEDS = range(5)


def sizes(seed, count):
    torch.manual_seed(seed)
    return torch.randint(1, 6, (count,)).tolist()


def dequantized(settings, *stored):
    format = formats_of(settings)[0]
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
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "INT4_AWQ"),
        (int4_settings(8, symmetric=False), "symmetric"),
        (int4_settings(8, num_bits=8), "num_bits"),
        (int4_settings(8, actorder="group"), "actorder"),
        (int4_settings(8) | {"format": "nvfp4-pack-quantized"}, "format"),
        (int4_settings(8) | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_other_settings_are_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        formats_of(settings)


def test_scales_that_do_not_fit_are_refused():
    weight = torch.zeros(8, 12).to(torch.float8_e4m3fn)
    for scales in (torch.ones(2, 2), torch.ones(2, math.ceil(12 / 4), dtype=torch.int32)):
        with pytest.raises(ValueError, match="its scales"):
            formats_of(fp8_settings(4, 4))[0].view(weight, scales)


def test_nl4_has_int4s_size_and_under_three_quarters_of_its_squared_error():
    torch.manual_seed(0)
    weights = torch.randn(300, 1024)
    nl4, int4 = (QUANTIZERS[name].quantize(weights) for name in ("nl4", "int4"))
    assert nl4.nbytes == int4.nbytes
    assert (
        0.7
        < (nl4.dequantize(torch.float32) - weights).norm() / (int4.dequantize(torch.float32) - weights).norm()
        < 0.75**0.5
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nl4_does_not_hide_a_weight_that_is_not_finite(bad):
    weights = torch.ones(2, 64).index_put((torch.tensor(0), torch.tensor(3)), torch.tensor(bad))
    is_finite = QUANTIZERS["nl4"].quantize(weights).dequantize(torch.float32).isfinite()
    assert not is_finite[0, 3] and is_finite[0, 32:].all() and is_finite[1].all()


@pytest.mark.parametrize("format", [name for name in FORMATS if "float" not in name])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_sample_has_the_values_of_the_whole(format, seed):
    rows, columns = (8 * size + 2 for size in sizes(seed, 2))
    matrix = random_stack(format, 1, rows, columns)[0]
    matrix = matrix.mT if seed % 2 else matrix
    places = torch.stack([torch.randint(size, (50,)) for size in matrix.shape], 1)
    assert torch.equal(matrix.sample(places), matrix.dequantize(torch.float32)[places.unbind(1)])
