"""Finds the names of other libraries that our source leans on without a promise that they stay.

Those are private names, names that are looked up with a default, and what is imported from a library's inner modules.
Run this after a change to the source or to a library. It prints what patching/requirements.py needs, and what is gone.
"""

import ast
import importlib.util
import re
import sys
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from accelerate_kt.patching.checks import missing_from, version_of
from accelerate_kt.patching.requirements import RECORD
from tools.releases import ROOT

LIBRARIES = ("torch", "transformers", "peft", "trl", "bitsandbytes", "deepspeed", "accelerate")
UNRECORDED = ROOT / "tools" / "unrecorded.toml"
_PRIVATE = re.compile(r"_(?!kt_)[A-Za-z]\w*")
_PATCHING = ("around", "replace", "rebuild", "add")


class Use(NamedTuple):
    name: str
    place: str  # file and line
    has_default: bool  # so that nothing fails where the name is gone


def is_private(name: str) -> bool:
    return bool(_PRIVATE.fullmatch(name))


def problems(found: list[Use]) -> list[str]:
    """List where the source and the recorded names disagree, each with its remedy."""
    recorded = {name for entries in RECORD.values() for names in entries for name in names.names}
    excused = {name for text in tomllib.loads(UNRECORDED.read_text("utf-8")).values() for name in text.split()}
    places, lines = {use.name: use.place for use in found}, []
    for name in sorted(places.keys() - recorded - excused):
        lines.append(
            f"{places[name]}: `{name}` is not recorded. Add it to patching/requirements.py or {UNRECORDED.name}."
        )
    for use in found:
        if use.has_default and is_private(use.name) and use.name not in excused:
            lines.append(f"{use.place}: `{use.name}` is read with a default. Read it plainly, or with `marker`.")
    for name in sorted(set(filter(is_private, recorded)) - places.keys()):
        lines.append(f"`{name}` is no longer used. Remove it from patching/requirements.py.")
    return lines


def gone() -> list[str]:
    """List the recorded names that the installed libraries lack."""
    for library in filter(importlib.util.find_spec, LIBRARIES):
        importlib.import_module(library)
    return [
        f"{names.library} {version_of(names.library)} lacks {names.owner}.{name}, so this is refused: {feature}."
        for feature, entries in RECORD.items()
        for names in entries
        for name in missing_from(names)
    ]


def uses(folder: Path = ROOT / "src") -> list[Use]:
    """Find every use in the source but the doctor's, which only reports and has to run beside broken libraries."""
    files = [file for file in sorted(folder.rglob("*.py")) if file.name != "accelerate_kt_doctor.py"]
    files = [file for file in files if file.parts[-2:] != ("patching", "requirements.py")]
    return [use for file in files for use in uses_in(file.read_text("utf-8"), file.relative_to(folder).as_posix())]


def uses_in(source: str, file: str) -> Iterator[Use]:
    tree = ast.parse(source)
    own, constants = set(_own_names(tree)), _constants(tree)
    skipped = {id(part) for node in ast.walk(tree) for part in _not_names(node)}
    for node in ast.walk(tree):
        place = f"{file}:{getattr(node, 'lineno', 0)}"
        if id(node) not in skipped:
            yield from (Use(name, place, False) for name in _names(node) if name not in own)
        asked = _asked_for(node)
        name = constants.get(asked.id) if isinstance(asked, ast.Name) else getattr(asked, "value", None)
        if isinstance(name, str) and name not in own and not name.startswith(("__", "_kt_")):
            yield Use(name, place, True)


def _not_names(node: ast.AST) -> Sequence[ast.AST]:
    """Return the nodes to skip: pieces of longer strings, imports for annotations, and the targets of patches."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), body=imports):
            return imports
        case ast.JoinedStr(values=parts) | ast.Call(func=ast.Attribute(attr="endswith" | "removesuffix"), args=parts):
            return [part for part in parts if isinstance(part, ast.Constant)]
        case ast.BinOp(right=ast.Constant() as part):
            return [part]
        case ast.Call(args=[_, part, *_]) if _called(node) in _PATCHING:
            return [part]
    return []


def _names(node: ast.AST) -> list[str]:
    match node:
        case ast.Attribute(attr=name) | ast.Constant(value=str(name)) if is_private(name):
            return [name]
        case ast.Call(keywords=keywords) if _called(node) == "overridden":
            return [keyword.arg for keyword in keywords if keyword.arg]
        case ast.Call(args=[_, ast.Constant(value=str(name))]) if _called(node) == "marker":
            return [name]
        case ast.ImportFrom(module=str(module), names=names) if module.partition(".")[0] in LIBRARIES:
            # torch marks what is private. The others promise only what their top level exports.
            is_inner = "._" in module or ("." in module and not module.startswith(("torch", "accelerate")))
            return [alias.name for alias in names if is_inner or is_private(alias.name)]
        case ast.ClassDef(bases=[_, *_], body=body):  # a private method that nothing here calls is an override
            called = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
            return [
                each.name
                for each in body
                if isinstance(each, ast.FunctionDef) and is_private(each.name) and each.name not in called
            ]
    return []


def _asked_for(node: ast.AST) -> ast.expr | None:
    """The name in `hasattr(x, name)`, `getattr(x, name, default)` or `vars(x).get(name)`."""
    match node:
        case (
            ast.Call(func=ast.Name(id="hasattr"), args=[_, name])
            | ast.Call(func=ast.Name(id="getattr"), args=[_, name, _])
        ):
            return name
        case ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[name, *_]) if _called(owner) == "vars":
            return name
    return None


def _called(node: ast.AST) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def _constants(tree: ast.Module) -> dict[str, str]:
    found = {}
    for node in tree.body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(value))):
                found[name] = value
    return found


def _own_names(tree: ast.Module) -> Iterator[str]:
    """What the file's classes both define and use."""
    yield from (node.name for node in tree.body if isinstance(node, ast.ClassDef))
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        for node in ast.walk(owner):
            match node:
                case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()) if is_private(name):
                    yield name
                case (
                    ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.ClassDef(name=name)
                    | ast.AnnAssign(target=ast.Name(id=name))
                ) if name in used and is_private(name):
                    yield name


if __name__ == "__main__":
    sys.exit("\n".join([*problems(uses()), *gone()]) or 0)
