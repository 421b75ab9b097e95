"""Tests that need CUDA. `make test-gpu` runs them on a real GPU where there is one, and else on the simulator."""

import importlib.util
import os

import pytest
import torch

import simulated_cuda
from helpers.launched import LaunchedPool

# The most important first, for a visit to a real GPU that may be cut short.
ORDER = [
    "jobs",
    "swapped_code",
    "host_state",
    "streaming",
    "counts",
    "offload",
    "devices",
    "doctor",
    "families",
    "simulator",
    "demo",
]

if simulated_cuda.DEVICES not in os.environ or not torch.cuda.is_available():
    raise pytest.UsageError("Run these tests with `make test-gpu`, which simulates GPUs where there are none.")
collect_ignore = [] if simulated_cuda.device_count() else ["test_gpu_simulator.py"]


@pytest.fixture(scope="session")
def ranks():
    """As the CPU's fixture, but the real launcher has started the ranks with `--use_kt`, even if there is one."""
    pools = {}
    yield lambda size: pools.setdefault(size, LaunchedPool(size))
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def stock():
    """`stock(function, ...)` calls it in one process with one GPU and unpatched libraries."""
    pool = LaunchedPool(1, is_stock=True)
    yield lambda *args, **kwargs: pool.run(*args, **kwargs)[0]
    pool.close()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: ORDER.index(item.path.stem.removeprefix("test_gpu_")))


def pytest_runtest_setup(item):
    libraries = [name for mark in item.iter_markers("needs") for name in mark.args]
    if missing := [name for name in libraries if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
