"""Finds out whether upstream still has the fault that a patch mends, by running its tests without that patch."""

import shlex
import tomllib
from collections.abc import Iterator

from tools.core_tests import EVERYTHING
from tools.environment import Environment, with_status
from tools.releases import ROOT
from tools.survey import Surveyed

WITNESSES = ROOT / "tools" / "witnesses.toml"
# Appended to a throw-away copy of patch.py. The fork itself has no way to be half applied.
LEAVING_ONE_OUT = """

import os

_apply = apply


def apply(patches, **options):
    _apply([each for each in patches if f"{each.target} {each.why}" != os.environ.get("WITHOUT_PATCH")], **options)
"""


def witnesses() -> dict[str, str]:
    return tomllib.loads(WITNESSES.read_text("utf-8"))


def verdicts(trial: Environment, patches: list[Surveyed]) -> Iterator[tuple[Surveyed, str]]:
    """`trial` has the fork with `LEAVING_ONE_OUT`."""
    failing: dict[Surveyed, str] = {}
    for patch in patches:
        if patch.until.startswith("Never"):
            yield patch, "a feature of ours"
            continue
        if witnesses().get(patch.target) == "":
            yield patch, "UNKNOWN: no test here can tell. If its source changed, read the change."
            continue
        selection = shlex.split(witnesses().get(patch.target, "")) or EVERYTHING
        outcomes = trial.pytest("--exitfirst", *selection, cwd=ROOT, WITHOUT_PATCH=f"{patch.target} {patch.why}")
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
