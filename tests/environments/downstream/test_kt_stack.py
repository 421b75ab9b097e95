"""transformers-kt's Trainer, peft-kt and kt-kernel on top of the fork, against one plain process."""

from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from accelerate.utils import KT_KERNEL_AVAILABLE, is_peft_available
from safetensors.torch import load_file

import checkpoints
from helpers.commands import launch, run
from recipe import train_plain

JOB = Path(__file__).with_name("kernel_job.py")
FSDP2 = ("--use_fsdp", "--fsdp_version", 2, "--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", "--num_processes", 2)
FLAGS = {
    "one process": ("--num_processes", 1),
    "two ranks, one file": (*FSDP2, "--fsdp_state_dict_type", "FULL_STATE_DICT"),
    "two ranks, sharded files": FSDP2,
}
TRAINED_IN_EXPERTS = {"lora": 12, "module_list-lora": 48, "full": 6}


def on_bf16(mode, job, *marks):
    return pytest.param("bf16", mode, job, marks=[pytest.mark.avx512_bf16, *marks])


@pytest.mark.parametrize(
    ("weights", "mode", "job"),
    [
        ("mxfp4", "lora", "one process"),
        ("mxfp4", "lora", "two ranks, one file"),
        on_bf16("lora", "one process", pytest.mark.slow),
        on_bf16("lora", "two ranks, sharded files"),
        on_bf16("module_list-lora", "two ranks, sharded files"),
        on_bf16("full", "one process"),
        on_bf16("full", "two ranks, sharded files"),
    ],
)
def test_trains_saves_and_resumes(tmp_path, weights, mode, job):
    plain = getattr(checkpoints, weights)(tmp_path / "base")
    launch(tmp_path, *FLAGS[job], JOB, weights, mode, tmp_path / "base")
    whole, resumed = (torch.load(tmp_path / name / "record.pt") for name in ("whole", "resumed"))
    assert whole["is_sharded"] == (job != "one process")
    assert sum(".experts." in name for name in whole["start"]) == TRAINED_IN_EXPERTS[mode]
    torch.testing.assert_close(resumed["end"], whole["end"], rtol=0, atol=0)
    assert_saved(tmp_path / "whole", whole["end"])

    losses, norms, end = train_plain(plain, whole["start"])
    assert whole["losses"] == pytest.approx(losses, rel=5e-3)
    assert whole["norms"] == pytest.approx(norms, rel=0.03)
    for name, start in whole["start"].items():
        # bf16 sends a few tokens to other experts, and rounds the weights themselves at every step.
        allowed = 0.25 * (end[name] - start).norm() + 2**-8 * end[name].norm()
        assert (whole["end"][name] - end[name]).norm() < allowed, name


def assert_saved(folder, trained):
    """Each trained tensor is in some file, under whatever name that file's format has for it."""
    saved = [tensor.float() for file in folder.glob("*.safetensors") for tensor in load_file(file).values()]
    for name, value in trained.items():
        assert any(value.shape == tensor.shape and value.equal(tensor) for tensor in saved), name


def test_this_is_the_downstream_stack_on_our_fork():
    names = {distribution.name.replace("_", "-") for distribution in distributions()}
    assert names >= {"accelerate", "accelerate-kt", "transformers-kt", "peft-kt", "kt-kernel"}
    assert not names & {"transformers", "peft"}
    assert is_peft_available()
    assert KT_KERNEL_AVAILABLE
    run("accelerate-kt", "doctor")
