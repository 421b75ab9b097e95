"""The recipe in examples/llama_factory, on a tiny MoE, against the same job on stock Accelerate in one process."""

import json
import sys

import pytest
import torch
from peft import PeftModel

from helpers.commands import ROOT, run
from helpers.models import build
from helpers.ranks import free_port
from helpers.tokenizer import tiny_tokenizer

RECIPE = ROOT / "examples" / "llama_factory"
TINY = {
    "dataset_dir": RECIPE,
    "template": "default",
    "use_cpu": "true",
    "bf16": "false",
    "max_steps": 3,
    "disable_shuffling": "true",
    "learning_rate": 0.01,
    "adam_epsilon": 0.0001,
}


def train(base, output, *flags, processes=1, **variables):
    settings = TINY | {"model_name_or_path": base, "output_dir": output, "per_device_train_batch_size": 4 // processes}
    result = run(
        *(sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", free_port(), *flags),
        *("--num_processes", processes, "-m", "llamafactory.launcher", RECIPE / "lora.yaml"),
        *(f"{key}={value}" for key, value in settings.items()),
        cwd=base,
        HF_HOME=base,
        CUDA_VISIBLE_DEVICES="",
        DISABLE_VERSION_CHECK=1,
        **variables,
    )
    history = json.loads((output / "trainer_state.json").read_text("utf-8"))["log_history"]
    steps = [(entry["loss"], entry["grad_norm"]) for entry in history if "loss" in entry]
    return steps, PeftModel.from_pretrained(build("qwen"), output).state_dict(), result.stderr


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    build("qwen").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def on_stock(base, tmp_path_factory):
    return train(base, tmp_path_factory.mktemp("stock"), ACCELERATE_KT_DISABLE=1)[:2]


@pytest.mark.parametrize("processes", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_the_experts_adapters_train(base, on_stock, tmp_path, processes):
    steps, weights, said = train(base, tmp_path, "--use_kt", processes=processes)
    assert f"This rank holds {8 // processes} of their 8 experts" in said
    factors = [value for name, value in weights.items() if ".experts." in name and "lora_B" in name]
    assert len(factors) == 4
    assert all(factor.any() for factor in factors)  # B starts at zero
    torch.testing.assert_close((steps, weights), on_stock, rtol=1e-3, atol=2e-5)
