"""The ms-swift recipe of docs/training.md, against the same job on stock Accelerate in one process."""

import pytest
import yaml

from helpers.front_ends import assert_matches_stock, block, rank_counts, run_recipe, tiny_settings
from helpers.ranks import free_port

TINY = {
    "model_type": "qwen3_moe",
    "template": "default",
    "torch_dtype": "float32",
    "fp16": False,
    "dataloader_num_workers": 0,
}


def swift_sft(folder, processes, **variables):
    settings = yaml.safe_load(block("yaml", "swift.yaml")) | tiny_settings(processes) | TINY
    assert settings["check_model"] is False  # or it would call ModelScope
    (folder / "swift.yaml").write_text(yaml.safe_dump(settings))
    command = block("bash", "swift sft").replace("NPROC_PER_NODE=2", "NPROC_PER_NODE=2" * (processes - 1))
    return run_recipe(folder, command, MASTER_PORT=free_port(), MODELSCOPE_CACHE=folder, **variables)


@pytest.fixture(scope="module")
def on_stock(tmp_path_factory):
    return swift_sft(tmp_path_factory.mktemp("stock"), 1, ACCELERATE_KT_DISABLE=1)


@pytest.mark.parametrize("processes", rank_counts(in_ci=2))
def test_swift_sft(on_stock, tmp_path, processes):
    assert_matches_stock(swift_sft(tmp_path, processes), on_stock, processes)
