import inspect
import sys
from types import ModuleType

import pytest

from accelerate_kt.patching.patch import apply, around
from accelerate_kt.patching.upstream import release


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


def test_one_target_that_cannot_be_wrapped_applies_nothing(library):
    original, library.now_a_number = library.greet, 3
    with pytest.raises(TypeError, match="not a callable"):
        apply([shouting(library, "greet"), shouting(library, "now_a_number")], aliases_in="library")
    assert library.greet is original


def test_two_patches_of_one_name_nest_and_reach_aliases(library):
    twice = around(library, "greet", why="", until="")(lambda original, *args, **kwargs: original(*args, **kwargs) * 2)
    apply([shouting(library, "greet"), twice], aliases_in="library")
    assert sys.modules["library.user"].hello("a", loud=True) == "A!A!"


@pytest.mark.parametrize(
    ("version", "expected"), [("1.16.0", (1, 16)), ("2.0.0rc1", (2, 0)), ("1.17.0.dev0", (1, 17)), ("1.14.0.post4", ())]
)
def test_a_forks_copy_of_accelerate_is_no_release(monkeypatch, version, expected):
    monkeypatch.setattr("accelerate.__version__", version)
    assert release() == expected
