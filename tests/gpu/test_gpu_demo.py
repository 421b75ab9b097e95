"""The demo on its pretrained model, which it downloads. `make test-demo` runs this, and `make test-gpu` does not."""

import os
import re
import sys

import pytest
import torch
from transformers import GenerationMixin

import demo
from accelerate_kt.kernels import bindings
from simulated_cuda import hub_kernels

QUICK = bool(os.environ.get("QUICK"))
STEPS, MAX_FINAL_LOSS = (4, 0.5) if QUICK else (12, 0.05)


@pytest.mark.pretrained
def test_the_demo_learns_with_its_experts_on_the_compiled_kernel(tmp_path, monkeypatch, capsys):
    kernels, call = set(), bindings._call
    monkeypatch.setattr(bindings, "_call", lambda name, *args: kernels.add(name) or call(name, *args))
    monkeypatch.setattr(sys, "argv", ["demo.py", "--output", str(tmp_path), f"--steps={STEPS}"])
    if QUICK:  # the answers are only printed, and each token takes the simulator a second
        generate = GenerationMixin.generate
        monkeypatch.setattr(GenerationMixin, "generate", lambda *a, **kw: generate(*a, **kw | {"max_new_tokens": 2}))
    torch.cuda.reset_peak_memory_stats()
    demo.main()
    before, after = map(float, re.search(r"went from (\S+) to (\S+) ", capsys.readouterr().out).groups())
    assert before == pytest.approx(3.55, abs=0.05)  # as on the CPU
    assert after <= MAX_FINAL_LOSS
    assert kernels == {"grouped_gemm", "grouped_wgrad", "swiglu", "swiglu_backward", "transposed", "low_rank"}
    assert hub_kernels.calls["LigerRMSNorm"] > 0
    assert torch.cuda.max_memory_allocated() < 1.2e9  # the experts alone are 2.4 GB
