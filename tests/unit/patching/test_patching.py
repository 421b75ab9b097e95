import inspect
import sys
from types import ModuleType

import pytest
import torch

from accelerate_kt.patching.patch import InstancePatch, apply, around
from accelerate_kt.patching.upstream import release


@pytest.fixture
def library(monkeypatch):
    def greet(name, mark="!", **others):
        """Upstream's words."""
        return name + mark

    module, user = ModuleType("library"), ModuleType("library.user")
    module.greet = user.hello = greet
    module.__version__ = "2.0.dev1"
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


@pytest.mark.parametrize(
    ("owner", "name"), [("library", "renamed"), ("library:Renamed", "greet"), ("library.moved", "greet")]
)
def test_one_missing_target_applies_nothing_and_names_the_release(library, owner, name):
    original = library.greet
    with pytest.raises(ImportError, match=rf"shouting with library 2\.0\.dev1, .* {owner.replace(':', '.')}\.{name}"):
        apply([shouting(library, "greet"), shouting(owner, name)], aliases_in="library", feature="shouting")
    assert library.greet is original


def test_only_a_release_from_before_a_target_may_lack_it(library):
    apply([around(library, "later", why="", until="", since="2.1")(print)], aliases_in="library")
    with pytest.raises(ImportError, match=r"library\.later"):
        apply([around(library, "later", why="", until="", since="2.0")(print)], aliases_in="library")


def test_whatever_else_is_among_the_modules_is_left_alone(library, monkeypatch):
    class Proxy:  # as a cffi library is, such as the one that `import cryptography` adds
        __slots__, __class__ = (), ModuleType

    class Lazy(ModuleType):
        @property
        def __dict__(self):
            raise AssertionError("woken")

    for name, entry in {"proxy": Proxy(), "lazy": Lazy("lazy"), "blocked": None}.items():
        monkeypatch.setitem(sys.modules, f"library.{name}", entry)
    apply([shouting(library, "greet")], aliases_in="")
    assert sys.modules["library.user"].hello("a", loud=True) == "A!"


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


def test_an_instance_patch_changes_one_object_and_can_end():
    patch, first, second = InstancePatch("A layer", "forward", "A reason."), torch.nn.ReLU(), torch.nn.ReLU()
    patch.install(first, lambda _: "lasting")
    with patch.during(first, lambda _: "passing"), patch.during(second, lambda _: "passing"):
        assert (first(0), second(0)) == ("passing", "passing")
    assert (first(0), second(torch.tensor(-1))) == ("lasting", 0)


def test_an_instance_patch_without_a_target_is_refused():
    with pytest.raises(ImportError, match=r"with torch \d.* torch\.nn\.modules\.activation\.ReLU\.renamed"):
        InstancePatch("A layer", "renamed", "A reason.").install(torch.nn.ReLU(), print)
