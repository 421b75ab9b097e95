import gc
import logging
import multiprocessing
import os
import sys
from collections import defaultdict

import pytest
import torch

import simulated_cuda
from helpers.ranks import RankPool, ThisProcess, reset_accelerate
from helpers.sampling import covering_sample

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
# Imported once by the fork server, not in each rank.
PRELOADED = [
    "accelerate",
    "transformers.trainer",
    "peft",
    "torch._inductor.compile_fx",  # which importing bitsandbytes loads
    "trl.trainer.sft_trainer",
    "accelerate_kt.prepare.steps",
    "pytest",
]
multiprocessing.set_forkserver_preload(PRELOADED)
POOLS = {1: ThisProcess()}
HAS_REAL_GPU = torch.cuda.is_available() and not simulated_cuda.device_count()


@pytest.fixture(autouse=True)
def _fresh_state():
    environment, threads = dict(os.environ), torch.get_num_threads()
    yield
    reset_accelerate(environment)
    torch.set_num_threads(threads)
    torch.autograd.set_multithreading_enabled(True)
    for pool in POOLS.values():
        pool.close_if_crowded()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(function, ...)` calls a module-level function on n gloo ranks and returns each one's result.

    `ranks(1)` is this process, with no process group.
    """
    yield lambda size: POOLS.setdefault(size, RankPool(size))
    for pool in POOLS.values():
        pool.close()


@pytest.fixture
def announced(caplog):
    """Returns what accelerate-kt has said to the user so far."""
    caplog.set_level(logging.WARNING, "accelerate_kt")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "accelerate_kt"]


def pytest_collection():
    gc.disable()  # collecting tests imports much, and leaves little garbage


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Mark the cases of each `sampled` test as `slow`, except a sample that covers every value of every parameter."""
    cases_of = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            cases_of[item.function].append(item)
    for cases in cases_of.values():
        sample = covering_sample([case.callspec.params for case in cases])
        for index, case in enumerate(cases):
            if index not in sample:
                case.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each garbage collection walks all that has been imported
    gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not (item.get_closest_marker("needs") and HAS_REAL_GPU):
        _fail_if_skipped(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _fail_if_skipped(report)
    return report


def _fail_if_skipped(report):
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"Unexpected skip: {report.longrepr}"
