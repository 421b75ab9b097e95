"""KT without `accelerate launch`: the recipes of docs/training.md, and a plugin that is given in Python."""

import os
import sys

import pytest
import torch
import yaml
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from accelerate.utils import KTransformersPlugin
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import accelerate_kt
from helpers.front_ends import assert_matches_stock, block, rank_counts, run_recipe, tiny_settings
from helpers.models import build
from helpers.ranks import free_port, heard
from helpers.trainer import ROWS


def on_ranks(command, processes):
    flags = f"--nproc_per_node {processes} --master_addr 127.0.0.1 --master_port {free_port()}"
    return command.replace("--nproc_per_node 2", flags)


def trl_sft(folder, processes, **variables):
    settings = yaml.safe_load(block("yaml", "sft.yaml")) | tiny_settings(processes) | {"dtype": "float32"}
    (folder / "sft.yaml").write_text(yaml.safe_dump(settings))
    return run_recipe(folder, on_ranks(block("bash", "trl sft"), processes), **variables)


def script(processes):
    """The notebook's job, with nothing of ours in it."""
    lines = block("python", "def train").replace("KTransformersPlugin, ", "").splitlines()
    return "\n".join([*(line for line in lines if "kt_config" not in line), f"train(**{tiny_settings(processes)})"])


@pytest.fixture(scope="module")
def on_stock(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("stock")).joinpath("train.py").write_text(script(1))
    return run_recipe(folder, f"{sys.executable} train.py", ACCELERATE_KT_DISABLE=1)


@pytest.mark.commands
@pytest.mark.parametrize("processes", rank_counts(in_ci=2))
def test_trl_sft(on_stock, tmp_path, processes):
    assert_matches_stock(trl_sft(tmp_path, processes), on_stock, processes)


@pytest.mark.commands
@pytest.mark.parametrize("processes", rank_counts(in_ci=1))
def test_torchrun(on_stock, tmp_path, processes):
    (tmp_path / "train.py").write_text(script(processes))
    assert_matches_stock(run_recipe(tmp_path, on_ranks(block("bash", "torchrun"), processes)), on_stock, processes)


@pytest.mark.commands
@pytest.mark.parametrize("processes", rank_counts(in_ci=2))
def test_a_notebook(on_stock, tmp_path, processes):
    call = f"lambda: train(**{tiny_settings(processes)})"
    launch = f"import accelerate; accelerate.notebook_launcher({call}, num_processes=2, use_port='{free_port()}')"
    (tmp_path / "cells").write_text(block("python", "def train") + (f"({call})()" if processes == 1 else launch))
    assert_matches_stock(run_recipe(tmp_path, f"{sys.executable} - < cells"), on_stock, processes)


def train_in_bf16(base, folder, order):
    """Returns the weights after three steps, which differ if the experts have no fp32 masters."""
    plugin = KTransformersPlugin(enabled=True, kt_config={"kt_num_threads": 1})
    made = {}
    settings = tiny_settings(int(os.environ.get("WORLD_SIZE", "1"))) | {"learning_rate": 1e-4, "save_strategy": "no"}
    for step in order.split():
        if step == "variable":
            os.environ.update(ACCELERATE_USE_KT="1", ACCELERATE_KT_NUM_THREADS="1")
        elif step == "plugin":
            Accelerator(kt_config=plugin)
        elif step == "model":
            made["model"] = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
        else:
            made["args"] = TrainingArguments(folder, **settings)
    trainer = Trainer(**made, train_dataset=ROWS)
    trainer.train()
    assert (trainer.accelerator.state.kt_config is plugin) == ("plugin" in order)
    assert accelerate_kt.describe(trainer.model).expert_layers == 2
    assert {p.dtype for name, p in trainer.model.named_parameters() if ".experts." in name} == {torch.float32}
    return {name: value.clone() for name, value in trainer.accelerator.get_state_dict(trainer.model).items()}


@pytest.mark.parametrize("size", [1, 2])
def test_a_plugin_given_in_python_reaches_trainer(ranks, tmp_path, size):
    build("qwen", dtype=torch.bfloat16).save_pretrained(base := tmp_path / "base")
    expected = ranks(size).run(train_in_bf16, base, tmp_path, "variable model arguments")[0]
    for order in (
        "plugin model arguments",
        "plugin arguments model",
        "model plugin arguments",
        "arguments plugin model",
    ):
        torch.testing.assert_close(ranks(size).run(train_in_bf16, base, tmp_path, order)[0], expected, rtol=0, atol=0)


def test_the_choice_ends_with_another_plugin_or_a_reset(tmp_path, monkeypatch):
    Accelerator(kt_config=KTransformersPlugin(enabled=True))
    AcceleratorState._reset_state(reset_partial_state=True)
    assert Accelerator().state.kt_config is None
    monkeypatch.setenv("ACCELERATE_USE_KT", "1")
    Accelerator(kt_config=KTransformersPlugin(enabled=False))
    TrainingArguments(tmp_path, use_cpu=True)
    assert Accelerator().state.kt_config is None


def sharding(variables, **options):
    os.environ.update(variables)
    if options:
        options = {"fsdp_plugin": FullyShardedDataParallelPlugin(**options)}
    with heard() as said:
        accelerator = Accelerator(**options)
    assert not (said and options)  # nothing is switched on for one who has brought a plugin
    return accelerator.is_fsdp2 and accelerator.state.fsdp_plugin.state_dict_type.name


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({"ACCELERATE_USE_KT": "0"}, {}, False),
        ({"ACCELERATE_USE_KT": "1"}, {}, "FULL_STATE_DICT"),
        ({"ACCELERATE_USE_KT": "1", "ACCELERATE_USE_FSDP": "true"}, {}, "FULL_STATE_DICT"),
        ({"ACCELERATE_USE_KT": "1", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}, {}, "SHARDED_STATE_DICT"),
        ({"ACCELERATE_USE_KT": "1"}, {"fsdp_version": 2}, "SHARDED_STATE_DICT"),
    ],
)
def test_fsdp2_is_switched_on_and_the_users_own_settings_hold(ranks, variables, options, expected):
    assert ranks(2).run(sharding, variables, **options) == [expected] * 2
