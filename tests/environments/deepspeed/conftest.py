"""Tests on real DeepSpeed, on CPU ranks. `make test-deepspeed` builds their environment and runs them."""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest

os.environ.update(
    DS_ACCELERATOR="cpu",
    CUDA_VISIBLE_DEVICES="",
    TORCH_EXTENSIONS_DIR=str(Path(sys.prefix, "extensions")),
    PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
)
# Once, not in each rank.
multiprocessing.set_forkserver_preload(["transformers.trainer", "peft", "torch._inductor.compile_fx", "pytest"])


@pytest.fixture(scope="session")
def two_ranks():
    from helpers.ranks import RankPool

    pool = RankPool(2)
    yield pool
    pool.close()
