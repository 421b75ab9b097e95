"""torchdata's stateful loader, which LLaMA-Factory's environment has."""

from contextlib import closing

import pytest

from helpers.epochs import assert_continues
from helpers.ranks import RankPool, ThisProcess


@pytest.mark.parametrize("size", [1, 2])
def test_a_stateful_loader_continues(tmp_path, size):
    with closing(RankPool(size) if size > 1 else ThisProcess()) as pool:
        assert_continues(pool, tmp_path, "stateful")
