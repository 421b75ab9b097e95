"""Runs our own core tests on older releases of Accelerate. `make test` covers the newest."""

import argparse
import sys
import tempfile
from pathlib import Path

from tools import environment, releases, support
from tools.environment import Environment, with_status
from tools.releases import ROOT, numbers

# The tests that depend most on upstream.
CORE = [
    "tests/unit/checkpoint/test_checkpoints.py",
    "tests/unit/config",
    "tests/unit/distributed/test_collectives_tensors.py",
    "tests/unit/distributed/test_unwrap.py",
    "tests/unit/fsdp2/test_fsdp2_cpu.py",
    "tests/unit/kt_kernel/test_contract.py",
    "tests/unit/prepare/test_experts_usage.py",
]
# What CI runs on the oldest release: the parts whose code differs between releases.
QUICK = [
    "tests/unit/checkpoint/test_checkpoints.py",
    "tests/unit/config/test_launch_file.py",
    "tests/unit/fsdp2/test_fsdp2_cpu.py",
    "tests/unit/kt_kernel/test_contract.py",
    "tests/unit/prepare/test_experts_usage.py::test_other_ways_to_clip",
]
EVERYTHING = ["tests/unit", "tests/end_to_end"]


def passes(fork: Environment, selection: list[str]) -> bool:
    """Run the selected tests in `fork`, print a summary, and return whether none failed."""
    outcomes = fork.pytest(*selection, cwd=ROOT)
    failed = with_status(outcomes, "failed")
    if failed:
        print(fork.log)
    print(f"tests: {len(with_status(outcomes, 'passed'))} passed, {len(failed)} failed", flush=True)
    return not failed


def older_tags() -> list[str]:
    """Return the newest tag of each supported minor release but the last, oldest first."""
    newest_of = {numbers(tag)[:2]: tag for tag in releases.published()}
    return [newest_of[minor] for minor in support.supported()[:-1]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest, in place of the core.")
    parser.add_argument("--tag", type=releases.parse_tag, help="default: each supported release but the newest")
    parser.add_argument("--everything", action="store_true", help="not only the core")
    parser.add_argument("--quick", action="store_true", help="part of the core, by default on the oldest release only")
    args, selection = parser.parse_known_args()
    if args.everything:
        selection = EVERYTHING + selection
    elif not selection:
        selection = [*QUICK, "-m", "not slow"] if args.quick else CORE
    results = []
    for tag in [args.tag] if args.tag else older_tags()[: 1 if args.quick else None]:
        print(f"Accelerate {tag}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            fork = environment.fork(Path(folder), tag)
            environment.require_active(fork)
            results.append(passes(fork, selection))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
