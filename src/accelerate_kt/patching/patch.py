"""Declares and applies patches: changes to one name in another library's module, class or object."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from accelerate_kt.patching.checks import is_before, refusal

Original = Callable[..., Any]  # the function that a patch wraps
Owner = ModuleType | type | str  # in a library that may be missing, its name: "module" or "module:Class"
_NAMESPACE = vars(ModuleType)["__dict__"]  # reads a module's own names, whatever a subclass does to attribute access


@dataclasses.dataclass(frozen=True)
class Patch:
    """A change to one name in a module or class."""

    owner: Owner
    name: str
    build: Callable[[Any], Any]  # from the present value to the patched one
    why: str
    until: str  # when the patch can be dropped
    is_new: bool = False
    since: str = ""  # an earlier release of the library may lack this name, and then lacks its fault too

    @property
    def target(self) -> str:
        """The full dotted name of what is patched."""
        if isinstance(self.owner, str):
            return f"{self.owner.replace(':', '.')}.{self.name}"
        if isinstance(self.owner, ModuleType):
            return f"{self.owner.__name__}.{self.name}"
        return f"{self.owner.__module__}.{self.owner.__qualname__}.{self.name}"

    @property
    def library(self) -> str:
        return self.target.partition(".")[0]

    def resolved(self) -> "Patch":
        """Return this patch with its owner imported, if that was given by name."""
        return (
            dataclasses.replace(self, owner=pkgutil.resolve_name(self.owner)) if isinstance(self.owner, str) else self
        )


@dataclasses.dataclass(frozen=True)
class InstancePatch:
    """A method that is replaced on single objects, which leaves their class and all other objects as they are."""

    owner: str  # which objects, in words
    name: str
    why: str
    until: str = "Never."

    def install(self, instance: object, method: Any) -> None:
        """Replace the method for the rest of the object's life. Raises if the object has no such method."""
        if not hasattr(instance, self.name):
            kind = type(instance)
            owner = instance.__name__ if isinstance(instance, ModuleType) else f"{kind.__module__}.{kind.__name__}"
            raise refusal("its patches", [f"{owner}.{self.name}"])
        if self.name == "__class__":
            instance.__class__ = method
        else:
            vars(instance)[self.name] = method

    @contextmanager
    def during(self, instance: object, method: Any) -> Iterator[None]:
        """Replace the method inside a `with` block. The object may be a module, for one of its functions."""
        own = {self.name: vars(instance)[self.name]} if self.name in vars(instance) else {}
        self.install(instance, method)
        try:
            yield
        finally:
            del vars(instance)[self.name]
            vars(instance).update(own)


@dataclasses.dataclass(frozen=True)
class GlobalHook:
    """A callback that is registered with a library for the whole process."""

    when: str  # it is called, in words
    install: Callable[[Any], object]  # registers it
    why: str


def around(owner: Owner, name: str, *, why: str, until: str, since: str = "") -> Callable[[Callable[..., Any]], Patch]:
    """Declare a wrapper for a function or method. It is called with the original, then the caller's arguments.

    The result keeps the original's docstring and signature, plus the wrapper's own optional arguments.
    """
    return lambda wrapper: Patch(owner, name, functools.partial(_wrap, wrapper), why, until, since=since)


def replace(owner: Owner, name: str, value: object, *, why: str, until: str) -> Patch:
    """Declare another value for a name that cannot be wrapped, such as a class."""
    return Patch(owner, name, lambda _: value, why, until)


def rebuild(owner: Owner, name: str, build: Callable[[Any], Any], *, why: str, until: str) -> Patch:
    """Declare a value that is made from the present one, for compiled code, which has no signature to keep."""
    return Patch(owner, name, build, why, until)


def add(owner: Owner, name: str, value: object, *, why: str, until: str) -> Patch:
    """Declare a name that upstream does not have."""
    return Patch(owner, name, lambda _: value, why, until, is_new=True)


def patches_in(module: ModuleType) -> list[Patch]:
    """Return the patches that a module declares at its top level."""
    return [value for value in vars(module).values() if isinstance(value, Patch)]


def activate(name: str) -> None:
    """Apply the patches in `accelerate_kt.patches.<name>`, if that has not been done.

    Patches call into every layer, so a layer that needs some asks for them by name, and does not import them.
    """
    importlib.import_module(f"accelerate_kt.patches.{name}").apply_patches()


def apply_module(module: str, *, aliases_in: str, feature: str = "its patches") -> None:
    """Apply every patch that one of our modules declares, as `apply` does."""
    apply(patches_in(sys.modules[module]), aliases_in=aliases_in, feature=feature)


def apply(patches: Iterable[Patch], *, aliases_in: str, feature: str = "its patches") -> None:
    """Apply all patches or none, then update `from x import y` copies in modules whose name starts `aliases_in`.

    If a target is missing, `feature` is refused with the library's version.
    """
    patches = [patch for patch in patches if _has_target(patch) or not is_before(patch.library, patch.since)]
    if missing := [patch.target for patch in patches if not _has_target(patch)]:
        raise refusal(feature, missing)
    patches = [patch.resolved() for patch in patches]
    # Build everything first, since that can fail too. Patches of one name nest, the first innermost.
    built: dict[tuple[Owner, str], Any] = {}
    for patch in patches:
        key = patch.owner, patch.name
        built[key] = patch.build(built[key] if key in built else getattr(*key, None))
    added = {(patch.owner, patch.name) for patch in patches if patch.is_new}
    replaced = {}
    for (owner, name), new in built.items():
        old = getattr(owner, name, None)
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        setattr(owner, name, staticmethod(new) if is_static else new)
        if isinstance(owner, ModuleType) and (owner, name) not in added:
            replaced[id(old)] = (old, new)  # holding `old` keeps its id from being reused
    for module_name, module in list(sys.modules.items()) if replaced else ():
        # Not `isinstance`, which believes proxies such as cffi's libraries, and wakes lazily loaded modules.
        if module_name.startswith(aliases_in) and issubclass(type(module), ModuleType):
            namespace = _NAMESPACE.__get__(module)
            for alias, value in list(namespace.items()):
                if id(value) in replaced:
                    namespace[alias] = replaced[id(value)][1]


def _has_target(patch: Patch) -> bool:
    try:
        owner = patch.resolved().owner
    except (ImportError, AttributeError):
        return False
    return patch.is_new or hasattr(owner, patch.name)


def _wrap(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    signature = inspect.signature(original)
    added = [
        parameter
        for parameter in inspect.signature(wrapper).parameters.values()
        if parameter.default is not parameter.empty and parameter.name not in signature.parameters
    ]
    parameters = sorted([*signature.parameters.values(), *added], key=lambda parameter: parameter.kind)
    patched.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return patched
