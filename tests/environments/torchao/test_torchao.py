"""torchao's low-bit AdamW trains on several ranks as in one plain process, and resumes."""

import pytest

from helpers.checkpoints import FULL, SHARDED
from helpers.loading import save_checkpoint
from helpers.optimizers import check_loop, check_trainer


@pytest.mark.parametrize(
    ("bits", "size", "other_size", "experts", "fsdp"),
    [
        (8, 2, 1, 5, FULL),
        (4, 1, 2, 5, FULL),
        pytest.param(8, 3, 2, 4, SHARDED, marks=pytest.mark.slow),
        pytest.param(4, 2, 3, 4, SHARDED, marks=pytest.mark.slow),
    ],
)
def test_a_plain_loop_matches_and_resumes(ranks, tmp_path, bits, size, other_size, experts, fsdp):
    checkpoint, name = save_checkpoint(tmp_path, experts=experts), f"torchao.optim:AdamW{bits}bit"
    check_loop(ranks, checkpoint, tmp_path / "state", name, size, other_size, fsdp)


def test_trainer_matches_and_resumes(ranks, tmp_path):
    check_trainer(ranks, save_checkpoint(tmp_path), tmp_path, "adamw_torch_8bit", 2)
