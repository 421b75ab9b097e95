"""Tests on real torchao, which stays out of the main environment because Transformers would import it in every job."""

import multiprocessing
import os

import pytest

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # it would compile its step for every shape, on every rank
multiprocessing.set_forkserver_preload(["trl.trainer.sft_trainer", "torchao.optim", "accelerate_kt.prepare.steps"])


@pytest.fixture(scope="session")
def ranks():
    from helpers.ranks import RankPool, ThisProcess

    pools = {1: ThisProcess()}
    yield lambda size: pools.setdefault(size, RankPool(size))
    for pool in pools.values():
        pool.close()
