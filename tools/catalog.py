"""Rewrites docs/patches.md, and the record of what each target looked like when we last looked."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from accelerate_kt.patches import instances
from accelerate_kt.patching.patch import GlobalHook, InstancePatch
from accelerate_kt.patching.requirements import RECORD as RELIED_ON
from tools.releases import ROOT
from tools.survey import Survey, survey

PAGE = ROOT / "docs" / "patches.md"
RECORD = ROOT / "tools" / "targets.json"
INTRODUCTION = """\
# Patches

<!-- `make docs` writes this page, from the patches themselves. -->

Every name that the fork changes or adds. Those in Accelerate are patched when it is imported, and those in other
libraries only once a feature needs them. [Following upstream](contributing.md#following-upstream) says how they
are kept current. On an unsupported release of Accelerate, only `Accelerator.__init__` is wrapped, to say so.
"""
ON_INSTANCES = "These are replaced on single objects, or only while one call runs."
HOOKS = "These hooks are registered with torch for the whole process."


def recorded() -> dict[str, str]:
    return json.loads(RECORD.read_text("utf-8"))


def generated(found: Survey) -> dict[Path, str]:
    problems = [f"src/{file} does not load. {error}" for file, error in found.unloadable.items()]
    seen = [patch for patch in found.patches if patch.is_installed]
    problems += [f"{patch.target} does not exist." for patch in seen if patch.source is None and not patch.is_new]
    if problems:
        raise SystemExit("\n".join(problems))
    # A library that this Python lacks keeps the lines that were written where it is installed.
    targets = {patch.target for patch in found.patches}
    record = {target: fingerprint for target, fingerprint in recorded().items() if target in targets}
    record |= {patch.target: patch.fingerprint for patch in seen}
    return {PAGE: _page(found), RECORD: json.dumps(record, indent=2, sort_keys=True) + "\n"}


def _page(found: Survey) -> str:
    lines = [INTRODUCTION.rstrip()]
    for file, patches in itertools.groupby(found.patches, lambda patch: patch.file):
        lines += ["", f"## [`{file}`](../src/{file})", "", "| Target | Why | Until |", "|---|---|---|"]
        for patch in patches:
            name = patch.target.removeprefix(file.removesuffix("py").replace("/", "."))
            cells = (f"`{name}`" + " (added)" * patch.is_new, patch.why, patch.until)
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    file = "accelerate_kt/patches/instances.py"
    lines += [
        "",
        f"## [`{file}`](../src/{file})",
        "",
        ON_INSTANCES,
        "",
        "| On | Name | Why | Until |",
        "|---|---|---|---|",
    ]
    for each in vars(instances).values():
        if isinstance(each, InstancePatch):
            lines.append(f"| {each.owner} | `{each.name}` | {each.why} | {each.until} |")
    lines += ["", HOOKS, "", "| Called | Why |", "|---|---|"]
    lines += [f"| {each.when} | {each.why} |" for each in vars(instances).values() if isinstance(each, GlobalHook)]
    lines += ["", "## Names that features rely on", "", "| Feature | In | Names |", "|---|---|---|"]
    for feature, entries in RELIED_ON.items():
        for entry in entries:
            names = ", ".join(f"`{name}`" for name in entry.names) + f" (since {entry.since})" * bool(entry.since)
            lines.append(f"| {feature} | `{entry.owner.replace(':', '.')}` | {names} |")
    return "\n".join(lines) + "\n"


def this_python(*arguments: str, cwd: Path, **variables: str) -> subprocess.CompletedProcess:
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)


if __name__ == "__main__":
    for file, text in generated(survey(this_python)).items():
        file.write_text(text, "utf-8")
