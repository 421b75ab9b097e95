"""Quantized weights, stored as their publishers store them."""

import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme


def fp8_settings(height, width):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [height, width]}


def _int4_weights(group_size):
    strategy = "group" if group_size else "channel"
    return {"num_bits": 4, "type": "int", "symmetric": True, "strategy": strategy, "group_size": group_size}


def int4_scheme(group_size):
    return QuantizationScheme(targets=["Linear"], weights=_int4_weights(group_size))


def int4_settings(group_size, **changes):
    group = {"targets": ["Linear"], "weights": _int4_weights(group_size) | changes}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}


def to_int4(weight, group_size):
    scale = weight.unflatten(1, (-1, group_size or weight.shape[1])).abs().amax(2) / 7.5
    return PackedQuantizationCompressor.compress({"weight": weight, "weight_scale": scale}, int4_scheme(group_size))


def quantized(method, name, weight):
    """Return the tensors to store, and the weight that they stand for. Only int4's resembles the one given."""
    if method == "int4":
        stored = to_int4(weight, 8)
        value = PackedQuantizationCompressor.decompress(stored, int4_scheme(8))["weight"]
        return {name.removesuffix("weight") + part: tensor for part, tensor in stored.items()}, value
    if method == "fp8":
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        values, scales = weight.to(torch.float8_e4m3fn), torch.rand(len(weight) // 8, weight.shape[1] // 16) + 0.5
        value = Fp8Dequantize(None)._dequantize_one(values, scales, torch.bfloat16)
        return {name: values, f"{name}_scale_inv": scales}, value
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


SETTINGS = {"int4": int4_settings(8), "fp8": fp8_settings(8, 16), "mxfp4": {"quant_method": "mxfp4"}}
