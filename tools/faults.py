"""Finds out whether upstream still has the fault that a patch fixes, by running its tests without that patch."""

import shlex
import tomllib
from collections.abc import Iterator

from tools.environment import Environment, with_status
from tools.releases import ROOT
from tools.survey import Surveyed

WITNESSES = ROOT / "tools" / "witnesses.toml"
# Appended to a throw-away copy of patch.py. The fork itself has no way to be half applied.
LEAVING_ONE_OUT = """

import os

_apply = apply


def apply(patches, **options):
    _apply([each for each in patches if each.target != os.environ.get("WITHOUT_PATCH")], **options)
"""


def witnesses() -> dict[str, dict[str, str]]:
    """Read, for each fix, the tests that fail without it (`tests`) or why none runs here (`elsewhere`)."""
    return tomllib.loads(WITNESSES.read_text("utf-8"))


def verdicts(trial: Environment, patches: list[Surveyed]) -> Iterator[tuple[Surveyed, str]]:
    """Yield each patch with whether it is still needed. The fork in `trial` must have `LEAVING_ONE_OUT`."""
    tests, elsewhere = witnesses()["tests"], witnesses()["elsewhere"]
    failing: dict[Surveyed, str] = {}
    for patch in patches:
        if not patch.is_fix:
            yield patch, "a feature of ours"
            continue
        if patch.target not in tests:
            yield patch, f"UNKNOWN: {elsewhere.get(patch.target, f'{WITNESSES.name} names no test for it')}"
            continue
        selection = shlex.split(tests[patch.target])
        outcomes = trial.pytest("--exitfirst", *selection, cwd=ROOT, WITHOUT_PATCH=patch.target)
        failed = with_status(outcomes, "failed")
        if "pytest" in failed:
            yield patch, f"UNKNOWN: `pytest {shlex.join(selection)}` did not run"
        elif failed:
            failing[patch] = failed[0]
        else:
            yield patch, f"FIXED UPSTREAM: its tests pass without it. It can go when: {patch.until}"
    # A test that fails with the patch too says nothing about upstream.
    control = trial.pytest(*sorted(set(failing.values())), cwd=ROOT) if failing else {}
    for patch, test in failing.items():
        is_sound = test in with_status(control, "passed")
        yield patch, f"still needed: {test} fails without it" if is_sound else f"UNKNOWN: {test} fails with it too"
