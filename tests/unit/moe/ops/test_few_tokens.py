"""A few tokens without gradients take a path of their own, with the same results."""

import os
import random

import pytest
import torch

from accelerate_kt.kernels import bindings
from accelerate_kt.moe.layers import grouped, lora
from helpers.loading import for_mode, launched, load, plain_model, save_checkpoint
from helpers.models import lora_config
from helpers.training import batch, make_accelerator


def with_adapters(model, kind, count):
    model = for_mode(model, kind, "lora" if count else "frozen")
    if count == 2:
        model.add_adapter("second", lora_config(kind, r=2))
        model.base_model.set_adapter(["default", "second"])
    return model.eval()


def logits_of_few(checkpoint, kind, adapters, format, is_compiled, chosen):
    launched(format)
    os.environ["ACCELERATE_KT_TRAINABLE_EXPERTS"] = chosen
    accelerator = make_accelerator()
    model = accelerator.prepare(with_adapters(load(checkpoint), kind, adapters))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(grouped, "run_experts", None)
        if not chosen:
            patch.setattr(lora, "_by_expert", None)  # which lays out every expert's B
        if not is_compiled:
            patch.setattr(bindings, "library", lambda: None)
        rows = batch(accelerator.process_index)
        return [model(input_ids=ids).logits for ids in (rows[:1, :1], rows[:2])]


@pytest.mark.parametrize("seed", range(8))
def test_matches_the_stock_model(ranks, tmp_path, seed):
    pick, kind, size = random.Random(seed).choice, ["qwen", "gpt_oss"][seed % 2], [1, 1, 2, 3][seed % 4 - seed // 4]
    adapters, format = [1, 2, 0][seed % 3], pick([None, "int8", "nl4"])
    chosen = '{"0": [1, 3]}' if seed == 3 else ""
    checkpoint = save_checkpoint(tmp_path, kind)
    plain = with_adapters(plain_model(checkpoint, format), kind, adapters)
    for rank, logits in enumerate(
        ranks(size).run(logits_of_few, checkpoint, kind, adapters, format, seed != 4, chosen)
    ):
        expected = [plain(input_ids=ids).logits for ids in (batch(rank)[:1, :1], batch(rank)[:2])]
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


def test_it_sees_a_step_of_the_optimizer(tmp_path):
    launched()
    model = make_accelerator().prepare(with_adapters(load(save_checkpoint(tmp_path), dtype=torch.bfloat16), "qwen", 1))
    for _ in range(2):
        with torch.inference_mode():
            few = model(input_ids=batch(0)[:1]).logits
        torch.testing.assert_close(few, model(input_ids=batch(0)[:1]).logits, rtol=0.05, atol=0.05)
        for name, parameter in model.named_parameters():
            parameter.data.mul_(-2 if ".experts." in name and "lora_B" in name else 1)
