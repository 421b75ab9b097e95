"""The maintainers' tools, as far as they need no other release. tests/environments/installs/ has the rest."""

import shutil

import pytest

from tools import releases, support
from tools.conformance import regressions
from tools.environment import Environment, Outcome, copy_package
from tools.inside import loopback_only
from tools.rebase import change
from tools.survey import Surveyed, signature_of, source_of

BASE = releases.base_tag()
MAJOR, MINOR, _ = releases.numbers(BASE)


def test_every_file_states_the_same_releases():
    assert support.supported()[-1] == (MAJOR, MINOR)
    for file, text in support.stating(BASE, support.supported()).items():
        assert file.read_text("utf-8") == text


@pytest.mark.parametrize(
    ("tag", "oldest", "limit"),
    [
        (f"{MAJOR}.{MINOR}.9", 0, f"{MAJOR}.{MINOR + 1}"),
        (f"{MAJOR}.{MINOR + 1}.0", 1, f"{MAJOR}.{MINOR + 2}"),
        (f"{MAJOR + 1}.0.0", 1, f"{MAJOR + 1}.1"),
    ],
)
def test_moving_to_a_tag_keeps_three_minor_releases(tmp_path, tag, oldest, limit):
    shutil.copytree(releases.ROOT / "docs", copy_package(tmp_path) / "docs")
    for file, text in support.stating(tag, support.supported_after(tag), tmp_path).items():
        file.write_text(text, "utf-8")
    floor = support.supported()[oldest]
    assert releases.base_tag(tmp_path) == tag
    assert support.supported(tmp_path)[::2] == (floor, releases.numbers(tag)[:2])
    assert f"accelerate>={floor[0]}.{floor[1]},<{limit}\n" in (tmp_path / "setup.cfg").read_text("utf-8")
    assert f"accelerate=={tag}\n" in (tmp_path / "constraints.txt").read_text("utf-8")


def test_a_release_cannot_be_skipped():
    with pytest.raises(SystemExit, match="untested"):
        support.supported_after(f"{MAJOR}.{MINOR + 2}.0")


@pytest.mark.parametrize("text", ["", "main", "1.16", "1.17.0rc1"])
def test_a_bad_tag_is_named(text):
    with pytest.raises(SystemExit, match=f"TAG={BASE}"):
        releases.parse_tag(text)


def versions_of_a_function():
    def target(a: int):
        """Old words."""
        return a

    yield target

    def target(a: int):
        """New
        words."""
        return a

    yield target

    def target(a: int):
        return -a

    yield target

    def target(a: int, b=1):
        return a

    yield target


def test_changes_are_told_apart():
    patches = [
        Surveyed("target", "", "", "", False, source_of(each), signature_of(each)) for each in versions_of_a_function()
    ]
    patches += [patches[0]._replace(source=None), patches[0]._replace(is_new=True)]
    assert [change(patch, patches[0].fingerprint) for patch in patches[1:]] == [
        "unchanged",
        "SOURCE CHANGED",
        "SIGNATURE CHANGED",
        "MISSING",
        "UPSTREAM HAS THIS NAME",
    ]


SUITE = """
import os, unittest

WORSE = "WORSE" in os.environ

class Suite(unittest.TestCase):
    def test_fine(self): pass
    def test_always_fails(self): self.fail()
    def test_fails(self): self.assertFalse(WORSE)
    @unittest.skipIf(WORSE, "")
    def test_skips(self): pass
    def test_fails_in_part(self):
        with self.subTest(): self.assertFalse(WORSE)
    if not WORSE:
        def test_vanishes(self): pass
"""


def test_whatever_stops_passing_is_a_regression(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    python, options = Environment(tmp_path), {"cwd": tmp_path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    before, after = (python.pytest("test_suite.py", **options, **extra) for extra in ({}, {"WORSE": "1"}))
    assert {test.split("::")[-1]: outcome.status for test, outcome in regressions(before, after).items()} == {
        "test_fails": "failed",
        "test_fails_in_part": "failed",
        "test_skips": "skipped",
        "test_vanishes": "not run",
    }
    assert len(regressions(before, {"pytest": Outcome("failed", "It crashed.")})) == 5


def test_only_this_machine_is_within_reach():
    """The rule is asked directly: no socket is opened."""
    for address in [("127.0.0.1", 1), ("::1", 1, 0, 0), ("localhost", 1), "/a/unix/socket"]:
        loopback_only.check("socket.connect", (None, address))
    for event, arguments in [
        ("socket.getaddrinfo", ("hub.invalid", 443)),
        ("socket.connect", (None, ("192.0.2.1", 1))),
    ]:
        with pytest.raises(ConnectionRefusedError, match="offline"):
            loopback_only.check(event, arguments)
