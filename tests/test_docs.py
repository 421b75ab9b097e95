import re
import runpy

import pytest

from helpers.commands import ROOT
from tools import catalogue
from tools.survey import survey

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "Run `make docs`."


def test_the_catalogue_of_patches_and_the_record_of_their_targets_are_current():
    for file, text in catalogue.generated(survey(catalogue.this_python)).items():
        assert file.read_text("utf-8") == text, f"Run `make docs`, and read what changes in {file.name}."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
