"""The supported releases and our version, in each file that states them."""

import ast
import re
from pathlib import Path

from tools.releases import ROOT, base_tag, numbers

HOOK = "src/_accelerate_kt_hook.py"
MINORS_KEPT = 3
Minors = tuple[tuple[int, ...], ...]


def supported(root: Path = ROOT) -> Minors:
    """Read the supported minor releases from the startup hook, oldest first."""
    return ast.literal_eval(re.findall(r"(?m)^SUPPORTED = (\(.*\))", (root / HOOK).read_text("utf-8"))[0])


def supported_after(tag: str, root: Path = ROOT) -> Minors:
    """Return the minor releases that are supported once the fork has moved to `tag`."""
    minors, minor = supported(root), numbers(tag)[:2]
    major, last = minors[-1]
    if minor not in ((major, last), (major, last + 1), (major + 1, 0)):
        raise SystemExit(f"Rebase onto the release after {major}.{last} first, or our range would take it in untested.")
    return tuple(sorted({*minors, minor}))[-MINORS_KEPT:]


def stating(tag: str, minors: Minors, root: Path = ROOT) -> dict[Path, str]:
    """Return the text of each file that names releases, for when `tag` is the newest and `minors` are supported."""
    names = [f"{major}.{minor}" for major, minor in minors]
    listed = " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    edits = [
        (HOOK, r"^SUPPORTED = \(.*\)", f"SUPPORTED = {minors}"),
        ("setup.cfg", r"^    accelerate>=.*", f"    accelerate>={names[0]},<{minors[-1][0]}.{minors[-1][1] + 1}"),
        ("constraints.txt", r"^accelerate==.*", f"accelerate=={tag}"),
        ("docs/install.md", r"(?<=^\| Accelerate \| )[^|]*(?= \|)", listed),
    ]
    if tag != base_tag(root):
        edits.append(("setup.cfg", r"^version = .*", f"version = {tag}.post1"))
    texts = {root / name: (root / name).read_text("utf-8") for name, _, _ in edits}
    for name, pattern, replacement in edits:
        texts[root / name], count = re.subn(pattern, replacement, texts[root / name], flags=re.MULTILINE)
        if count != 1:
            raise SystemExit(f"{name} should have one line that matches {pattern}, and has {count}.")
    return texts
