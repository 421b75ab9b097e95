"""Model families on a GPU: one for each kind of activation, or all in `make test-gpu-all`."""

import pytest

from helpers.family_sweep import WHOLE_SWEEP, assert_family_matches, cases

SPREAD = {"deepseek_v4", "gemma4", "gpt_oss", "mixtral", "nemotron_h", "switch_transformers", "vitpose_backbone"}


@pytest.mark.parametrize("mode", ["lora", "full"] if WHOLE_SWEEP else ["lora"])
@pytest.mark.parametrize(("family", "size"), cases(SPREAD))
def test_matches(ranks, tmp_path, family, mode, size):
    assert_family_matches(ranks(size), tmp_path, family, mode, "cuda")
