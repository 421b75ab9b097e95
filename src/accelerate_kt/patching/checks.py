"""Checks that other libraries still have the names in `requirements.py`, and refuses a feature whose name is gone."""

import functools
import importlib.metadata
import pkgutil
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.version import Version

from accelerate_kt.patching.requirements import OLDEST, RECORD, Feature, Names

_found_markers: set[str] = set()


def require(feature: Feature) -> None:
    """Raise `ImportError` if an imported library lacks a name that `feature` relies on."""
    if missing := [f"{names.owner}.{name}" for names in RECORD[feature] for name in missing_from(names)]:
        raise refusal(feature, missing)


def marker(owner: object, name: str, default: Any = None) -> Any:
    """Read a private attribute that a library sets on some objects only, such as `_orig_mod`.

    Its absence means `default` only while the library still sets it anywhere. Otherwise this raises `ImportError`.
    """
    if hasattr(owner, name):
        return getattr(owner, name)
    if name not in _found_markers:
        recorded = [(feature, names) for feature in RECORD for names in RECORD[feature] if name in names.names]
        for feature, names in recorded:
            if name in missing_from(names):
                raise refusal(feature, [f"{names.owner}.{name}"])
        if all(sys.modules.get(names.library) for _, names in recorded):
            _found_markers.add(name)
    return default


def missing_from(names: Names) -> list[str]:
    """Return the names that their library lacks: none if it is not imported, or is from before these names."""
    if sys.modules.get(names.library) is None or is_before(names.library, names.since or OLDEST.get(names.library, "")):
        return []
    if names.is_in_source:
        source = _source_of(names.owner)
        return [name for name in names.names if not _is_set_in(source, name)]
    try:
        owner = pkgutil.resolve_name(names.owner)
    except (ImportError, AttributeError):
        return list(names.names)
    return [name for name in names.names if not hasattr(owner, name)]


def is_before(library: str, release: str) -> bool:
    """Whether a library is older than `release`, if one is given. A development build counts as its release."""
    return bool(release) and Version(Version(version_of(library)).base_version) < Version(release)


def version_of(library: str) -> str:
    """Return the imported module's own version, since a fork's distribution has another name."""
    module = sys.modules.get(library)
    return str(module.__version__) if module and hasattr(module, "__version__") else _installed_version(library)


def refusal(feature: str, missing: Iterable[str]) -> ImportError:
    """Return the error for a feature that cannot run. `missing` holds dotted names, each starting with its library."""
    missing = [name.replace(":", ".") for name in missing]
    libraries = dict.fromkeys(name.partition(".")[0] for name in missing)
    releases = " and ".join(f"{library} {version_of(library)}" for library in libraries)
    return ImportError(
        f"accelerate-kt cannot provide {feature} with {releases}, in which it does not find {', '.join(missing)}. "
        f"Install the release of {' and '.join(libraries)} that accelerate-kt's constraints.txt names, or a newer "
        "accelerate-kt. ACCELERATE_KT_DISABLE=1 runs the job without accelerate-kt."
    )


def _installed_version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def _is_set_in(source: str, name: str) -> bool:
    """Whether code defines, calls, assigns, declares or quotes the name. A comment or a mere read does not count."""
    found = re.finditer(rf'{name}(\(| = |: |")', source)  # a pattern that starts with plain text is much quicker
    return any(not re.match(r"\w", source[each.start() - 1]) for each in found)


@functools.cache
def _source_of(module: str) -> str:
    """Read the text of a module, or of a whole package. Importing it could take seconds."""
    library, *parts = module.split(".")
    path = Path(sys.modules[library].__path__[0], *parts)
    files = path.rglob("*.py") if path.is_dir() else path.parent.glob(f"{path.name}.py")
    return "\n".join(file.read_text("utf-8") for file in files)
