import re
import runpy

import pytest

from helpers.commands import ROOT
from helpers.snippets import needs_ranks, run_snippet, snippets_in
from tools import catalog, faults
from tools.survey import survey

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_tables_of_settings_and_pairs_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert page.read_text("utf-8") == text, "Run `make docs`."


@pytest.fixture(scope="module")
def surveyed():
    return survey(catalog.this_python)


def test_the_catalog_of_patches_and_the_record_of_their_targets_are_current(surveyed):
    for file, text in catalog.generated(surveyed).items():
        assert file.read_text("utf-8") == text, f"Run `make docs`, and read what changes in {file.name}."
    unrecorded = {patch.target for patch in surveyed.patches} - set(catalog.recorded())
    assert not unrecorded, "Build their library's environment, as with `make test-deepspeed`, then run `make docs`."


def test_each_fix_has_a_witness(surveyed):
    listed = [target for table in faults.witnesses().values() for target in table]
    fixes = {patch.target for patch in surveyed.patches if patch.is_fix}
    assert sorted(listed) == sorted(fixes), f"Update {faults.WITNESSES.name}."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("page", "code"),
    [pytest.param(page, code, id=f"{page.name}:{line}") for page in PAGES for line, code in snippets_in(page).items()],
)
def test_snippet_runs(ranks, tmp_path, page, code):
    ranks(2 if needs_ranks(code) else 1).run(run_snippet, code, page, tmp_path)


def test_a_broken_snippet_is_found_and_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```bash\nls\n```\n\n- A list:\n\n  ```py\n  model.eval()\n  modle.train()\n  ```\n")
    ((line, code),) = snippets_in(page).items()
    with pytest.raises(NameError, match="modle") as caught:
        run_snippet(code, page, tmp_path)
    assert (line, caught.traceback[-1].lineno + 1) == (8, 9)
