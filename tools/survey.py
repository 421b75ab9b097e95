"""Lists every patch, with its target as stock code has it. It runs in a process of its own, with the fork off."""

import ast
import dataclasses
import hashlib
import importlib.util
import inspect
import json
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any, NamedTuple

from tools.releases import ROOT


class Surveyed(NamedTuple):
    target: str
    file: str  # under src/
    why: str
    until: str
    is_new: bool
    source: str | None  # None when there is no such name
    signature: str
    is_installed: bool = True  # its library, in the Python that was asked

    @property
    def is_fix(self) -> bool:
        """Whether it fixes something that its library may fix too."""
        return not self.until.startswith("Never")

    @property
    def fingerprint(self) -> str:
        if self.source is None:
            return "absent"
        return f"{hashlib.sha256(self.source.encode()).hexdigest()[:12]} {self.signature}".strip()


class Survey(NamedTuple):
    patches: list[Surveyed]
    unloadable: dict[str, str]  # files of patches, each with its error


def survey(run: Callable[..., CompletedProcess]) -> Survey:
    """List every patch in the Python that `run` starts, as `Environment.run` does."""
    result = run("-m", "tools.survey", cwd=ROOT, ACCELERATE_KT_DISABLE="1")
    if result.returncode:
        raise SystemExit(f"accelerate_kt does not import on this release:\n{result.stderr}")
    patches, unloadable = json.loads(result.stdout.splitlines()[-1])
    return Survey([Surveyed(*patch) for patch in patches], unloadable)


def source_of(value: Any) -> str:
    """Return a target's source without its docstrings, whose changes cannot break a patch."""
    value = inspect.unwrap(value.func if isinstance(value, cached_property) else getattr(value, "fget", value))
    try:
        source = textwrap.dedent(inspect.getsource(value))
        nodes = list(ast.walk(ast.parse(source)))
    except TypeError:  # data, or compiled code
        return _without_addresses(repr(value))
    except IndentationError:  # a method with a string that reaches the margin
        return source
    lines: list[str | None] = [*source.splitlines()]
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            for number in range(node.body[0].lineno - 1, node.body[0].end_lineno or 0):
                lines[number] = None
    return "\n".join(filter(None, lines))


def signature_of(value: Any) -> str:
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    return _without_addresses(str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])))


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _loaders() -> Iterator[tuple[str, Callable[[], list[Any]]]]:
    """Yield each file of the series, then of `patches/`, with a function that loads its patches."""
    import accelerate_kt
    from accelerate_kt.patching.patch import patches_in
    from accelerate_kt.patching.series import load_patches, patch_files

    def load_module(name: str) -> list[Any]:
        if not (patches := patches_in(importlib.import_module(name))):
            raise ValueError("It declares no patch at its top level, where the catalog looks.")
        return patches

    for module, file in patch_files().items():
        yield f"{module.replace('.', '/')}.py", partial(load_patches, module, file)
    package = Path(accelerate_kt.__file__).parent
    for file in sorted((package / "patches").rglob("*.py")):
        if file.stem not in ("__init__", "instances"):
            path = file.relative_to(package.parent)
            yield path.as_posix(), partial(load_module, ".".join(path.with_suffix("").parts))


def _look_at(patch: Any, file: str) -> Surveyed:
    declared = patch.target, file, patch.why, patch.until, patch.is_new
    if importlib.util.find_spec(patch.target.partition(".")[0]) is None:
        return Surveyed(*declared, None, "", is_installed=False)
    owner = patch.resolved().owner
    if not hasattr(owner, patch.name):
        return Surveyed(*declared, None, "")
    value = getattr(owner, patch.name)
    is_generated = patch.name == "__init__" and dataclasses.is_dataclass(owner)
    return Surveyed(*declared, source_of(owner if is_generated else value), signature_of(value))


def _survey_this_process() -> Survey:
    found = Survey([], {})
    for file, load in _loaders():
        try:
            found.patches.extend([_look_at(patch, file) for patch in load()])
        except Exception as error:
            found.unloadable[file] = f"{type(error).__name__}: {error}"
    return found


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(_survey_this_process())}\n")
