import inspect
import sys
from types import ModuleType

import pytest

from accelerate_kt.patching.patch import apply, around


@pytest.fixture
def library(monkeypatch):
    def greet(name, mark="!", **others):
        """Upstream's words."""
        return name + mark

    module, user = ModuleType("library"), ModuleType("library.user")
    module.greet = user.hello = greet
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setitem(sys.modules, "library.user", user)
    return module


def shouting(owner, name):
    @around(owner, name, why="", until="")
    def patch(original, *args, loud=False, **kwargs):
        return original(*args, **kwargs).upper() if loud else original(*args, **kwargs)

    return patch


def test_a_wrapper_keeps_upstreams_interface_and_reaches_aliases(library):
    apply([shouting(library, "greet")], aliases_in="library")
    assert sys.modules["library.user"].hello("a", "?", loud=True) == "A?"
    assert str(inspect.signature(library.greet)) == "(name, mark='!', *, loud=False, **others)"
    assert library.greet.__doc__ == "Upstream's words."


def test_one_missing_target_applies_nothing(library):
    original = library.greet
    with pytest.raises(ImportError, match=r"library\.renamed"):
        apply([shouting(library, "greet"), shouting(library, "renamed")], aliases_in="library")
    assert library.greet is original
