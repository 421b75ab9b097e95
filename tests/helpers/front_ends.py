"""The recipes of docs/training.md, shrunk to a tiny model and three steps."""

import itertools
import json
import os
import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from helpers.commands import ROOT, run
from helpers.models import build
from helpers.ranks import LOOPBACK
from helpers.tokenizer import tiny_tokenizer

PAGE = ROOT / "docs" / "training.md"


def rank_counts(in_ci):
    """Return the numbers of ranks to try: `in_ci`, or one and two under `ALL_FRONT_ENDS=1`."""
    return [1, 2] if os.environ.get("ALL_FRONT_ENDS") else [in_ci]


class Outcome(NamedTuple):
    steps: list  # each one's loss and gradient norm
    adapter: dict
    said: str


def block(language, containing):
    """Return the page's one code block in `language` that contains the text, with a local model."""
    blocks = re.findall(rf"(?s)```{language}\n(.*?)```", PAGE.read_text("utf-8"))
    (found,) = [text for text in blocks if containing in text]
    return found.replace("Qwen/Qwen3-30B-A3B", "base")


def tiny_settings(processes):
    """Return Trainer's settings, with the same micro-batches for any number of ranks, so router losses agree."""
    return {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2 // processes,
        "learning_rate": 0.01,
        "adam_epsilon": 0.0001,
        "logging_steps": 1,
        "report_to": "none",
    }


def run_recipe(folder, command, **variables):
    """Run a shell command beside the model `base` and the folder `data`."""
    build("qwen").save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    (folder / "data").mkdir()
    words = "the quick brown fox jumps over a lazy dog and runs far away".split()  # noqa: SIM905
    rows = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in itertools.pairwise(words)]
    (folder / "data" / "train.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    private = {
        "HF_HOME": folder,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
    }
    result = run("bash", "-c", command, cwd=folder, **private, **variables)
    (checkpoint,) = folder.glob("output/**/checkpoint-3")
    history = json.loads((checkpoint / "trainer_state.json").read_text("utf-8"))["log_history"]
    steps = [(entry["loss"], entry["grad_norm"]) for entry in history if "loss" in entry]
    return Outcome(steps, load_file(checkpoint / "adapter_model.safetensors"), result.stdout + result.stderr)


def assert_matches_stock(outcome, stock, processes):
    assert f"This rank holds {8 // processes} of their 8 experts" in outcome.said
    assert outcome.said.count("needs FSDP2, so it is switched on") == processes - 1
    factors = [value for name, value in outcome.adapter.items() if ".experts." in name and "lora_B" in name]
    assert (len(outcome.steps), len(factors)) == (3, 4)
    assert all(factor.any() for factor in factors)  # B starts at zero
    torch.testing.assert_close(outcome[:2], stock[:2], rtol=1e-3, atol=2e-5)
