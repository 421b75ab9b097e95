"""Tests on real torch-xla, with its CPU runtime. `make test-xla` builds their environment and runs them."""

import multiprocessing
import os

import pytest

# Before torch-xla is imported: it would otherwise ask a cloud metadata server whether this is a TPU.
os.environ.update(TPU_SKIP_MDS_QUERY="1", PJRT_DEVICE="CPU")
multiprocessing.set_forkserver_preload(["accelerate", "torch_xla", "pytest"])  # once, not in each rank


@pytest.fixture(scope="module")
def ranks():
    """Processes of this file's own, since XLA's runtime is set up once per process."""
    from helpers.ranks import RankPool

    pools = {}
    yield lambda size: pools.setdefault(size, RankPool(size))
    for pool in pools.values():
        pool.close()
