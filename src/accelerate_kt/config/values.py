"""The kinds of value that a setting can have, and hints for misspelled keys.

Each kind reads what people write in YAML, flags, variables and Python.
"""

import difflib
import json
import math
import os
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from accelerate.utils import str_to_bool

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Kind(Generic[T_co]):
    """A type of setting: what it allows, in words, and a function that converts a value or raises `ValueError`."""

    allowed: str
    read: Callable[[object], T_co]

    def checked(self, value: object, source: str) -> T_co:
        """Convert a value, or raise a `ValueError` that names its `source` and what is allowed."""
        try:
            return self.read(value)
        except ValueError:
            raise ValueError(f"{source} is {shown(value)}, but must be {self.allowed}.") from None


def whole_number(minimum: int) -> Kind[int]:
    """Make the kind for integers from `minimum` up."""

    def read(value: object) -> int:
        number = float(_scalar(value))  # people write 1e8, which YAML takes for text
        if not number.is_integer() or number < minimum:
            raise ValueError
        return int(number)

    return Kind(f"a whole number, {minimum} or more", read)


def one_of(*choices: str) -> Kind[str]:
    """Make the kind for a choice between names, in any letter case."""
    lowered = [choice.lower() for choice in choices]

    def read(value: object) -> str:
        text = _scalar(value).lower()
        return choices[lowered.index("no" if text == "false" else text)]  # YAML reads a bare `no` as false

    return Kind(f"one of {', '.join(choices)}", read)


def either(first: Kind[object], second: Kind[object]) -> Kind[object]:
    """Make the kind that tries `first`, then `second`."""

    def read(value: object) -> object:
        try:
            return first.read(value)
        except ValueError:
            return second.read(value)

    return Kind(f"{first.allowed}, or {second.allowed}", read)


def _scalar(value: object) -> str:
    if isinstance(value, Collection) and not isinstance(value, str):
        raise ValueError
    return str(value).strip()


def _read_number(value: object) -> float:
    if not 0 <= (number := float(_scalar(value))) < math.inf:
        raise ValueError
    return number


def _read_text(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError
    return str(value)


def _read_names(value: object) -> str:
    names = value if isinstance(value, list) else [value]
    if any(type(name) not in (str, int) for name in names):
        raise ValueError
    return ",".join(part.strip() for name in names for part in str(name).split(","))


def _read_section(value: object) -> object:
    if value and not isinstance(value, Mapping):
        raise ValueError
    return value or {}


def _read_pattern(value: object) -> str:
    try:
        return re.compile(_read_text(value)).pattern
    except re.error as error:
        raise ValueError from error


def _read_activation_policy(value: object) -> dict[str, str]:
    policy = json.loads(value) if isinstance(value, str) else value
    if not isinstance(policy, Mapping):
        raise ValueError
    side, action = one_of("cpu", "gpu"), one_of("retain", "recompute")
    return {side.read(key): action.read(choice) for key, choice in policy.items()}


def _read_experts_by_layer(value: object) -> dict[int, list[int]]:
    mapping = json.loads(value) if isinstance(value, str) else value
    if not isinstance(mapping, Mapping):
        raise ValueError
    index, chosen = whole_number(0).read, {}
    for layer, experts in mapping.items():
        experts = experts.tolist() if hasattr(experts, "tolist") else experts
        if not isinstance(experts, list | tuple | set | range) or index(layer) in chosen:
            raise ValueError
        chosen[index(layer)] = sorted(set(map(index, experts)))
    return dict(sorted(chosen.items()))


BOOLEAN = Kind("true or false", lambda value: bool(str_to_bool(_scalar(value))))
NUMBER = Kind("a number, 0 or more", _read_number)
TEXT = Kind("text", _read_text)
NAMES = Kind("a list of names, or names with commas between them", _read_names)
SECTION = Kind("a section, with its keys indented on the lines below", _read_section)
PATTERN = Kind("a regular expression", _read_pattern)
EXPERTS_BY_LAYER = Kind(
    'a mapping from layer numbers to lists of experts, such as {"0": [3, 7]}', _read_experts_by_layer
)
ACTIVATION_POLICY = Kind("a mapping from cpu and gpu to retain or recompute", _read_activation_policy)


def as_text(value: object) -> str:
    """Write a value as an environment variable holds it, for kt-kernel too."""
    return value if isinstance(value, str) else json.dumps(value)


def shown(value: object) -> str:
    """Abbreviate a value for a message. YAML's aliases can make a short file hold a list with billions of items."""
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring, brief.maxother = 2, 200, 200
    return brief.repr(value)


def suggestion(key: str, section: str, known: Mapping[str, Collection[str]]) -> str:
    """Say which key an unknown one may stand for. `known` holds each section's keys, and the top level's under ""."""
    written = key.strip().lower().replace("-", "_")
    scored = [(_similarity(written, name, home), home == section, name, home) for home in known for name in known[home]]
    similarity, is_here, name, home = max(scored, key=lambda row: (row[0] + 0.1 * row[1], row[1]))
    if similarity < 0.6:
        return f"The keys are {', '.join(known[section])}."
    if is_here:
        return f"Did you mean `{name}`?"
    where = f"indented under `{home}:`" if home else "at the top level"
    return f"It belongs {where}." if name == key else f"Did you mean `{name}`, {where}?"


def _similarity(written: str, name: str, section: str) -> float:
    """Compare with a key's name, with and without its section's prefix, from 0 to 1."""
    spellings = {name, name.removeprefix(f"{section}_"), name.removeprefix(section.removesuffix("config"))}
    return max(difflib.SequenceMatcher(None, written, spelling).ratio() for spelling in spellings)
