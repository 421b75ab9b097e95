"""Tries the patches on a release of Accelerate. If it is newer than ours and all is well, moves the fork onto it."""

import argparse
import difflib
import sys
import tempfile
import textwrap
from pathlib import Path

from tools import catalog, conformance, core_tests, environment, faults, releases, support
from tools.releases import numbers
from tools.survey import Survey, Surveyed, survey

MISSING, TAKEN, UNCHANGED, UNRECORDED = "MISSING", "UPSTREAM HAS THIS NAME", "unchanged", "not recorded"


def change(patch: Surveyed, recorded: str | None) -> str:
    """Say how a patch's target differs from its recorded fingerprint."""
    if not patch.is_installed:
        return "library not installed"
    if patch.is_new:
        return "added by us" if patch.source is None else TAKEN
    if patch.source is None:
        return MISSING
    if recorded is None:
        return UNRECORDED
    if recorded == patch.fingerprint:
        return UNCHANGED
    return "SOURCE CHANGED" if recorded.partition(" ")[2] == patch.signature else "SIGNATURE CHANGED"


def report_targets(found: Survey, tag: str, folder: Path) -> bool:
    """Print how each patch's target has changed in `tag`, and return whether the patches can be applied."""
    base, record = releases.base_tag(), catalog.recorded()
    changes = {patch: change(patch, record.get(patch.target)) for patch in found.patches}
    print(f"Targets in Accelerate {tag}, against {base}")
    for patch, status in changes.items():
        print(f"  {status:<24}{patch.target}")
    for file, error in found.unloadable.items():
        print(f"  {'DOES NOT LOAD':<24}src/{file}: {error}")
    if changed := {patch.target: patch.source or "" for patch, status in changes.items() if "CHANGED" in status}:
        before = {patch.target: patch.source or "" for patch in survey(environment.fork(folder, base).run).patches}
        for target, source in changed.items():
            lines = difflib.unified_diff(before[target].splitlines(), source.splitlines(), base, tag, lineterm="", n=2)
            print(f"\n{target}\n" + textwrap.indent("\n".join(lines) or "Its library has changed.", "  "))
    return not found.unloadable and not {MISSING, TAKEN} & set(changes.values())


def trial_package(folder: Path, tag: str) -> Path:
    """Copy the fork into `folder`, changed so that it accepts `tag` and can leave a patch out."""
    package = environment.copy_package(folder)
    with open(package / support.HOOK, "a", encoding="utf-8") as file:
        file.write(f"\nSUPPORTED += ({numbers(tag)[:2]},)\n")
    with open(package / "src/accelerate_kt/patching/patch.py", "a", encoding="utf-8") as file:
        file.write(faults.LEAVING_ONE_OUT)
    return package


def rebase(tag: str, until: str, is_quick: bool, folder: Path) -> bool:
    """Check targets, faults and tests on `tag`, stopping after `until`. Return whether every step passed."""
    is_newer = numbers(tag) > numbers(releases.base_tag())
    minors = support.supported_after(tag) if is_newer and until == "end" else ()
    package = trial_package(folder / "package", tag)
    trial = environment.fork(folder / "trial", tag, package)
    found = survey(trial.run)
    if not report_targets(found, tag, folder / "base"):
        print(f"\nThe patches do not fit Accelerate {tag}. Nothing was changed.")
        return False
    if until == "targets":
        return True
    environment.require_active(trial)
    print(f"\nFaults in Accelerate {tag}")
    for patch, verdict in faults.verdicts(trial, found.patches):
        print(f"  {patch.target}: {verdict}")
    if until == "faults":
        return True
    print("\nOur tests, then upstream's")
    ours, upstreams = (core_tests.CORE, conformance.QUICK) if is_quick else (core_tests.EVERYTHING, [])
    if not all([core_tests.passes(trial, ours), conformance.conforms(tag, upstreams, package)]):
        print(f"\nTests fail on Accelerate {tag}. Nothing was changed.")
        return False
    if not is_newer:
        print(f"\nAll is well. {tag} is not newer than {releases.base_tag()}, so nothing was changed.")
        return True
    for file, text in (support.stating(tag, minors) | catalog.generated(found)).items():
        file.write_text(text, "utf-8")
    print(f"\nThe fork is now {tag}.post1. Read the changes above, run `make test`, and commit.")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tag", type=releases.parse_tag, help="such as 1.16.0, v1.16.0 or latest")
    parser.add_argument("--until", choices=("targets", "faults", "end"), default="end", help="stop after that report")
    parser.add_argument("--quick", action="store_true", help="run only our core tests and upstream's quick ones")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory() as folder:
        return 0 if rebase(args.tag, args.until, args.quick, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
