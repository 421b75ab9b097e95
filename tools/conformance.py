"""Runs upstream's own tests on stock Accelerate and on the fork. What passes on stock must pass on the fork."""

import argparse
import functools
import hashlib
import json
import platform
import sys
import tempfile
from collections import Counter
from importlib.metadata import distributions
from pathlib import Path

from tools import environment, releases
from tools.environment import Outcome, with_status

# The files that reach our patches and take seconds.
QUICK = [f"tests/test_{name}.py" for name in ("accelerator", "cpu", "dataclasses", "launch", "utils")]
# It runs the examples, which need the Hub and are not in the source distribution.
LEFT_OUT = ("tests/test_examples.py",)
NOT_RUN = Outcome("not run", "")


def regressions(on_stock: dict[str, Outcome], on_fork: dict[str, Outcome]) -> dict[str, Outcome]:
    """Return the fork's outcome for each test that passes on stock and not on the fork."""
    compared = {test: on_fork.get(test, on_fork.get("pytest", NOT_RUN)) for test in with_status(on_stock, "passed")}
    return {test: outcome for test, outcome in compared.items() if outcome.status != "passed"}


def conforms(tag: str, selection: list[str], package: Path | None = None, verbose: bool = False) -> bool:
    """Run upstream's tests on stock and on the fork, print the regressions, and return whether there are none.

    `selection` holds files or test ids, and means all files when empty. Each gets a process, since they leak state.
    """
    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = releases.unpack_source(tag, folder)
        files = sorted(str(file.relative_to(source)) for file in source.glob("tests/**/test_*.py"))
        stock = functools.cache(lambda: environment.stock(folder / "stock", tag))
        fork = environment.fork(folder / "fork", tag, package)
        environment.require_active(fork)
        for part in selection or [file for file in files if file not in LEFT_OUT]:
            saved = _stock_results(tag, part)
            if not saved.exists():
                outcomes = stock().pytest(part, cwd=source)
                if "pytest" in outcomes:
                    raise SystemExit(f"{part} did not run on stock Accelerate {tag}:\n{stock().log}")
                saved.write_text(json.dumps(outcomes, indent=1), "utf-8")
            on_stock = {test: Outcome(*outcome) for test, outcome in json.loads(saved.read_text("utf-8")).items()}
            counts = Counter(outcome.status for outcome in on_stock.values())
            worse = regressions(on_stock, fork.pytest(part, cwd=source)) if counts["passed"] else {}
            totals += counts + Counter(worse=len(worse))
            print(f"{part}: {counts['passed']} pass on stock, {counts['passed'] - len(worse)} of them on the fork")
            for test, outcome in worse.items():
                print(f"  {outcome.status.upper()} {test}: {outcome.reason}")
            if worse and verbose:
                print(fork.log)
            sys.stdout.flush()
    print(f"Accelerate {tag}. Left out: {totals['skipped']} that skip and {totals['failed']} that fail on stock.")
    print(f"Stock's results, with the reasons, are in {_stock_results(tag, '').parent}")
    print(f"conformance: {totals['passed'] - totals['worse']} passed, {totals['worse']} failed")
    return totals["passed"] > 0 and not totals["worse"]


def _stock_results(tag: str, part: str) -> Path:
    """Return the file that caches stock's outcomes for this tag, dependencies, test runner and machine."""
    packages = sorted({f"{each.name}=={each.version}" for each in distributions() if "accelerate" not in each.name})
    recipe = Path(environment.__file__).read_bytes()
    key = hashlib.sha256(repr((sys.version, platform.node(), packages, recipe)).encode()).hexdigest()[:12]
    folder = releases.cache() / tag / f"stock-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{part.replace('/', '-')}.json"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", help="files or test ids, such as tests/test_utils.py; default: all")
    parser.add_argument("--tag", type=releases.parse_tag, default=releases.base_tag())
    parser.add_argument("--quick", action="store_true", help="only the quick files that reach our patches")
    parser.add_argument("--verbose", action="store_true", help="show pytest's output for each regression")
    args = parser.parse_args()
    selection = args.tests + (QUICK if args.quick else [])
    return 0 if conforms(args.tag, selection, verbose=args.verbose) else 1


if __name__ == "__main__":
    sys.exit(main())
