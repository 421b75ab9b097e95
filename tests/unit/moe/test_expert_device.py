"""`kt_expert_device` on a machine with no GPU. tests/gpu has the rest."""

import pytest

import accelerate_kt
from helpers.models import build
from helpers.training import make_accelerator


def test_gpu_without_one_is_an_error_and_auto_uses_the_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_KT_EXPERT_DEVICE", "gpu")
    with pytest.raises(ValueError, match="`kt_expert_device` is gpu, but this job has no GPU"):
        make_accelerator().prepare(build())
    monkeypatch.setenv("ACCELERATE_KT_EXPERT_DEVICE", "auto")
    assert accelerate_kt.describe(make_accelerator().prepare(build())).stream_threshold is None
