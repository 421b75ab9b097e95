"""torchdata's stateful loader, which LLaMA-Factory's environment has."""

from contextlib import closing

import pytest

from helpers.epochs import assert_continues, save_straight_after_resuming
from helpers.ranks import RankPool, ThisProcess


@pytest.mark.parametrize("size", [1, 2])
def test_a_stateful_loader_continues(tmp_path, size):
    with closing(RankPool(size) if size > 1 else ThisProcess()) as pool:
        assert_continues(pool, tmp_path, "stateful")


@pytest.mark.parametrize(("size", "places"), [(1, (2, 3, 4)), (2, (2,))])
def test_it_keeps_its_place_when_saved_straight_after_a_resume(tmp_path, size, places):
    """In the first epoch, at its end, and in the second."""
    with closing(RankPool(size) if size > 1 else ThisProcess()) as pool:
        for seen in places:
            pool.run(save_straight_after_resuming, tmp_path / str(seen), seen)
