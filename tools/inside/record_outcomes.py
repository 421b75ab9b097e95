"""A pytest plugin that writes each test's worst outcome, and the reason for it, as JSON."""

import json
from pathlib import Path

import pytest

RANK = ("passed", "skipped", "failed")
_outcomes: dict[str, tuple[str, str]] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _record(report)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _record(report)


def pytest_sessionfinish(session: pytest.Session) -> None:
    if not hasattr(session.config, "workerinput"):  # xdist's workers report to their parent
        session.config.getoption("outcomes").write_text(json.dumps(_outcomes), "utf-8")


def _record(report: pytest.CollectReport | pytest.TestReport) -> None:
    if isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
    else:
        reason = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext[-500:])
    earlier = _outcomes.get(report.nodeid, ("passed", ""))
    _outcomes[report.nodeid] = max(earlier, (report.outcome, reason), key=lambda outcome: RANK.index(outcome[0]))
