"""Every MoE family in the installed Transformers matches plain PyTorch, or is refused by name.

`make test` runs one family of each shape. `make test-families` runs all of them, on one rank and on two.
"""

import pytest

from helpers.families import FAMILIES, is_on_common_interface, tiny_model
from helpers.family_sweep import WHOLE_SWEEP, assert_family_matches, cases, documented
from helpers.training import make_accelerator

SPREAD = {
    *("aria", "deepseek_v3", "deepseek_v4", "ergo", "gpt_oss", "longcat_flash", "mixtral", "muse_spark"),
    *("nemotron_h", "qwen3_moe", "switch_transformers", "dbrx", "jetmoe", "llama4"),
}


def test_the_docs_list_every_family_once():
    lists = [documented(heading) for heading in ("Supported families", "Unsupported families")]
    assert sorted(family for listed in lists for family in listed) == sorted(FAMILIES)
    assert set(filter(is_on_common_interface, FAMILIES)) <= lists[0]


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["full", "lora"])
@pytest.mark.parametrize(("family", "size"), cases(SPREAD))
def test_matches(ranks, tmp_path, family, mode, size):
    assert_family_matches(ranks(size), tmp_path, family, mode, "cpu")


@pytest.mark.parametrize(
    "family", sorted(documented("Unsupported families") if WHOLE_SWEEP else documented("Unsupported families") & SPREAD)
)
def test_refused_by_name(family):
    model = tiny_model(family)
    with pytest.raises(ValueError, match=f"no routed experts were found in {type(model).__name__}"):
        make_accelerator().prepare(model)
