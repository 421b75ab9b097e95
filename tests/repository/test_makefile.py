"""`make help`, and the targets that CI names."""

import re

from helpers.commands import ROOT, run

TARGETS = re.findall(r"(?m)^(\w[\w-]*):", (ROOT / "Makefile").read_text("utf-8"))


def test_the_default_goal_describes_every_target():
    listing = run("make", cwd=ROOT, MAKEFLAGS="").stdout
    assert re.findall(r"(?m)^  ([\w-]+) +\S", listing) == TARGETS


def test_ci_runs_the_targets_that_the_help_says_it_does():
    section = run("make", "help", cwd=ROOT, MAKEFLAGS="").stdout.split("Tests that CI runs")[1].split("\n\n")[0]
    (in_ci,) = re.findall(r"targets=\((.*?)\)", (ROOT / ".ci" / "run").read_text("utf-8"), re.DOTALL)
    assert sorted(in_ci.split()) == sorted([*re.findall(r"(?m)^  ([\w-]+)", section), "lint"])
