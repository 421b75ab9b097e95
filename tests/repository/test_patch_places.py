"""Other libraries' code is replaced only through a declared patch, so that docs/patches.md is complete."""

import ast
import re

import pytest
import torch

from accelerate_kt.patches import instances
from accelerate_kt.patching.patch import InstancePatch
from helpers.commands import ROOT

PACKAGE = ROOT / "src" / "accelerate_kt"
SOURCES = {file.relative_to(PACKAGE).as_posix(): file.read_text("utf-8") for file in PACKAGE.rglob("*.py")}
DECLARED = {name: patch for name, patch in vars(instances).items() if isinstance(patch, InstancePatch)}
OF_TORCH = {name for name, value in (vars(torch.nn.Module) | vars(torch.optim.Optimizer)).items() if callable(value)}
METHODS = {patch.name for patch in DECLARED.values()} | OF_TORCH - {"cpu"}  # which is also a launch argument


def replaced_by_hand(source):
    """The methods that code assigns on any object but `self`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case (
                ast.Attribute(attr=name, ctx=ast.Store())
                | ast.Subscript(value=ast.Call(func=ast.Name(id="vars")), slice=ast.Constant(name), ctx=ast.Store())
                | ast.Call(func=ast.Name(id="setattr"), args=[_, ast.Constant(name), _])
            ):
                yield from {name} & METHODS
            case ast.Call(func=ast.Name(id="overridden"), keywords=keywords):
                yield from (each.arg for each in keywords if each.arg in METHODS or isinstance(each.value, ast.Lambda))


def test_no_method_is_replaced_by_hand():
    found = [(file, name) for file, source in SOURCES.items() for name in replaced_by_hand(source)]
    assert found == [("patching/patch.py", "__class__")]


@pytest.mark.parametrize(
    "code",
    ["m.forward = f", "vars(m)['zero_grad'] = f", "setattr(m, 'train', f)", "overridden(m, novel=lambda: None)"],
)
def test_a_method_that_is_replaced_by_hand_is_found(code):
    assert list(replaced_by_hand(code))


def test_patches_are_declared_only_in_their_tree():
    declaring = {"Patch", "InstancePatch", "GlobalHook", "add", "around", "rebuild", "replace"}
    for file, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module == "accelerate_kt.patching.patch":
                names = {alias.name for alias in node.names}
                assert file.startswith(("patches/", "patching/")) or not names & declaring, file


def test_global_hooks_are_registered_only_where_they_are_declared():
    registers = re.compile(r"\bregister_(optimizer|module)_\w+_hook|torch\.library\b")
    assert [file for file, source in SOURCES.items() if registers.search(source)] == ["patches/instances.py"]


def test_every_instance_patch_is_used():
    others = "".join(source for file, source in SOURCES.items() if file != "patches/instances.py")
    others += "".join(file.read_text("utf-8") for file in (ROOT / "src" / "accelerate").rglob("*.py"))
    assert [name for name in DECLARED if name not in others] == []


def test_every_name_that_is_activated_has_patches_to_apply():
    asked = {
        node.args[0].value
        for file in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "activate"
        and isinstance(node.args[0], ast.Constant)
    }
    assert "torch.gloo" in asked
    assert [name for name in asked if "def apply_patches(" not in SOURCES[f"patches/{name.replace('.', '/')}.py"]] == []
