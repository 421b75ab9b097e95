import re
import runpy

import pytest

from helpers.commands import ROOT
from tools import catalogue, faults
from tools.survey import survey

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_tables_of_settings_and_pairs_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert page.read_text("utf-8") == text, "Run `make docs`."


@pytest.fixture(scope="module")
def surveyed():
    return survey(catalogue.this_python)


def test_the_catalogue_of_patches_and_the_record_of_their_targets_are_current(surveyed):
    for file, text in catalogue.generated(surveyed).items():
        assert file.read_text("utf-8") == text, f"Run `make docs`, and read what changes in {file.name}."
    unrecorded = {patch.target for patch in surveyed.patches} - set(catalogue.recorded())
    assert not unrecorded, "Build their library's environment, as with `make test-deepspeed`, then run `make docs`."


def test_each_fix_has_a_witness(surveyed):
    listed = [target for table in faults.witnesses().values() for target in table]
    fixes = {patch.target for patch in surveyed.patches if patch.is_fix}
    assert sorted(listed) == sorted(fixes), f"Update {faults.WITNESSES.name}."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
