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
SHARDED = ("--use_fsdp", "--fsdp_version", 2, "--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP")
SHARDED += ("--fsdp_state_dict_type", "FULL_STATE_DICT")
NEEDS_BF16 = pytest.mark.avx512_bf16


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    ("weights", "mode"),
    [("mxfp4", "lora"), pytest.param("bf16", "lora", marks=NEEDS_BF16), pytest.param("bf16", "full", marks=NEEDS_BF16)],
)
def test_trains_saves_and_resumes(tmp_path, weights, mode, processes):
    plain = getattr(checkpoints, weights)(tmp_path / "base")
    flags = SHARDED if processes > 1 else ()
    launch(tmp_path, *flags, "--num_processes", processes, JOB, weights, mode, tmp_path / "base")
    whole, resumed = (torch.load(tmp_path / name / "record.pt") for name in ("whole", "resumed"))
    assert whole["is_sharded"] == (processes > 1)
    assert sum(name.startswith("kt.") for name in whole["start"]) == (12 if mode == "lora" else 6)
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
