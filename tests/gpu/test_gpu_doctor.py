"""`accelerate-kt doctor --train`."""

import importlib.util
import re
import sys

import pytest
import torch

from accelerate_kt.cli import trial_training
from accelerate_kt.moe.layers import grouped
from helpers.commands import run

# Without its checks of the installation, since `make test-gpu` can run from the source tree.
TRAIN = "import accelerate_kt_doctor as d; d.problems = lambda *_: []; raise SystemExit(d.main(['--train']))"


def test_it_trains_with_each_expert_device():
    report = run(sys.executable, "-c", TRAIN).stdout
    print(report)
    cases = re.findall(r"(?m)^(\d) x cuda, experts (\w+), \w+, \w+ +ok", report)
    sizes = "12"[: torch.cuda.device_count()]
    assert cases == [(size, device) for size in sizes for device in ("cpu", "gpu", "auto") for _ in range(2)]
    assert "the compiled kernel" in report
    assert (", 0 Hub kernels" in report) == (importlib.util.find_spec("kernels") is None)
    assert report.endswith("No problems found.\n")


@pytest.mark.parametrize(
    ("fault", "verdict"), [(lambda rows: rows * 0.5, "WRONG"), (lambda rows: rows.cpu(), "FAILED")]
)
def test_it_notices_an_engine_at_fault(monkeypatch, capsys, fault, verdict):
    run = grouped.GroupedExperts._run
    monkeypatch.setattr(grouped.GroupedExperts, "_run", lambda *args, **kwargs: fault(run(*args, **kwargs)))
    assert trial_training.main() == 1
    assert capsys.readouterr().out.count(verdict) == 6
