"""Imports point one way."""

import ast
import graphlib
from collections import defaultdict

from helpers.commands import ROOT

PACKAGE = ROOT / "src" / "accelerate_kt"


def imported_by(file):
    """Also inside functions, which is where a cycle hides."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_cycle_runs_through_the_subpackages_and_top_level_modules():
    graph = defaultdict(set)
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).with_suffix("").parts[0]
        graph[part] |= {name.split(".")[1] for name in imported_by(file) if name.startswith("accelerate_kt.")} - {part}
    assert "experts" in graph["fsdp2"]
    graphlib.TopologicalSorter(graph).prepare()  # its error names the cycle
