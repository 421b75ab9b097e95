"""Tests on real downstream packages. `make test-downstream` builds their environments and runs them."""

import multiprocessing
import os
import sys

import pytest
import torch

os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
multiprocessing.set_forkserver_preload(["peft", "accelerate_kt.prepare.steps"])  # once, not in each rank
LEFT_OUT = pytest.StashKey[list[str]]()
HAS_BF16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
if not HAS_BF16:
    # With AVX-512 but no BF16, kt-kernel would load a build that cannot train.
    os.environ["KT_KERNEL_CPU_VARIANT"] = "avx2"


def pytest_configure(config):
    config.addinivalue_line("markers", "avx512_bf16: kt-kernel has this only for CPUs with AVX-512 BF16")


def pytest_collection_modifyitems(config, items):
    if HAS_BF16:
        return
    left_out = [item for item in items if item.get_closest_marker("avx512_bf16")]
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)
    config.stash[LEFT_OUT] = [item.nodeid for item in left_out]


def pytest_terminal_summary(terminalreporter, config):
    for test in config.stash.get(LEFT_OUT, ()):
        terminalreporter.write_line(f"Left out, since this CPU lacks AVX-512 BF16: {test}")
