"""Quantizing with Accelerate's own functions, and 4-bit layers in one process."""

import copy
import dataclasses
import pickle

import bitsandbytes as bnb
import pytest
import torch
from accelerate import Accelerator, init_empty_weights
from accelerate.utils import BnbQuantizationConfig, load_and_quantize_model
from safetensors.torch import save_file
from torch import nn

from helpers.models import build
from helpers.quantized import (
    BF16,
    FP16,
    FP32,
    UINT8,
    as_bytes,
    build_4bit,
    pretend_avx512_bf16,
    to_4bit,
    without_repacking,
)

X = torch.randn(5, 64, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 4))


def quantized(tmp_path, is_empty, device_map=None, **settings):
    config = BnbQuantizationConfig(bnb_4bit_compute_dtype="fp32", torch_dtype=FP32, **settings)
    if not is_empty:
        return load_and_quantize_model(network(), config, device_map=device_map)
    save_file(network().state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    with init_empty_weights():
        model = network()
    return load_and_quantize_model(model, config, str(tmp_path / "model.safetensors"), device_map)


@pytest.mark.parametrize("is_empty", [False, True], ids=["loaded", "empty"])
@pytest.mark.parametrize(
    ("given", "storage", "device_map"),
    [
        ("uint8", UINT8, None),
        ("bf16", BF16, "auto"),
        ("float16", FP16, {"": "cpu"}),
        (FP32, FP32, dict.fromkeys("024", "cpu")),
    ],
)
def test_quantizes_on_the_cpu_into_the_storage_type(tmp_path, is_empty, given, storage, device_map):
    model = quantized(tmp_path, is_empty, device_map, load_in_4bit=True, bnb_4bit_quant_storage=given)
    expected = network()
    for index in (0, 2):
        assert model[index].weight.dtype == storage
        packed, state = bnb.functional.quantize_4bit(expected[index].weight.data)
        expected[index].weight.data = bnb.functional.dequantize_4bit(packed, state)
    torch.testing.assert_close(without_repacking(model)(X), expected(X))


@pytest.mark.parametrize("is_empty", [False, True], ids=["loaded", "empty"])
def test_quantizes_to_8_bits_on_the_cpu(tmp_path, is_empty):
    model = quantized(tmp_path, is_empty, load_in_8bit=True)
    assert model[0].weight.dtype == torch.int8
    torch.testing.assert_close(model(X), network()(X), rtol=0, atol=0.01)


def test_the_storage_type_is_an_ordinary_field():
    assert BnbQuantizationConfig(load_in_4bit=True).bnb_4bit_quant_storage == UINT8
    config = BnbQuantizationConfig(load_in_4bit=True, bnb_4bit_quant_storage="bf16")
    for other in (dataclasses.replace(config), pickle.loads(pickle.dumps(config))):
        assert other.bnb_4bit_quant_storage == BF16


@pytest.mark.parametrize("given", ["int4", torch.float64, 8])
def test_an_unknown_storage_type_is_refused(given):
    with pytest.raises(ValueError, match=r"bnb_4bit_quant_storage.*Choose uint8"):
        BnbQuantizationConfig(load_in_4bit=True, bnb_4bit_quant_storage=given)


def test_a_layer_that_does_not_fill_its_storage_is_named():
    config = BnbQuantizationConfig(load_in_4bit=True, bnb_4bit_quant_storage="fp32")
    with pytest.raises(ValueError, match=r"12 weights of `0`.*skip_modules"):
        load_and_quantize_model(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4)), config)


def test_says_once_that_experts_stay_unquantized(announced):
    model = load_and_quantize_model(build("granite"), BnbQuantizationConfig(load_in_4bit=True, torch_dtype=BF16))
    Accelerator(cpu=True).prepare(model)
    (message,) = announced()
    assert "experts are not 4-bit" in message
    assert "torch.bfloat16. They are 69%" in message


@pytest.mark.parametrize(("kind", "count"), [("qwen", 1), ("dense", 0)])
def test_prepare_says_so_too(announced, kind, count):
    Accelerator(cpu=True).prepare(build_4bit(kind))
    assert sum("experts are not 4-bit" in message for message in announced()) == count


def repackable(**options):
    """Wide enough for the layout of AVX-512 BF16. Gradients reach the first layer only through the 4-bit one."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), to_4bit(nn.Sequential(nn.Linear(128, 64)), **options))


def evaluate(model):
    # Repacking comes before the product, whose kernel this CPU may not have.
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(bnb, "matmul_4bit", lambda x, *args, **kwargs: x)
        model.eval()(X)


@pytest.mark.parametrize("options", [{}, {"storage": BF16, "double": True}], ids=["uint8", "bf16, double"])
@pytest.mark.parametrize("is_early", [True, False], ids=["before prepare", "after prepare"])
def test_an_evaluation_does_not_change_the_gradients(options, is_early):
    expected, model = repackable(**options), pretend_avx512_bf16(repackable(**options))
    if is_early:
        evaluate(model)
        assert model[1][0].weight.quant_state.packing_format_for_cpu
    model = Accelerator(cpu=True).prepare(model)
    evaluate(model)
    for each in (model, expected):
        each.train()(X).square().sum().backward()
    assert torch.equal(model[0].weight.grad, expected[0].weight.grad)
    assert as_bytes(model.state_dict()) == as_bytes(expected.state_dict())


def test_a_model_that_only_infers_keeps_the_fast_layout_and_saves_exactly():
    model = Accelerator(cpu=True).prepare(pretend_avx512_bf16(repackable()).requires_grad_(False))
    expected = as_bytes(copy.deepcopy(model.state_dict()))
    evaluate(model)
    assert model[1][0].weight.quant_state.packing_format_for_cpu
    assert as_bytes(model.state_dict()) == expected


def test_a_layer_whose_exact_scales_are_gone_is_refused():
    model = repackable()
    weight = model[1][0].weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(ValueError, match=r"repacked `1\.0`.*Load the model again"):
        Accelerator(cpu=True).prepare(model)
