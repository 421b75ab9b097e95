"""Suggesting the real key for a misspelled one.

Kinds of setting value. Each reads what people write in YAML, flags, variables and Python.
"""

import difflib
import json
import math
import os
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from accelerate.utils import str_to_bool


def suggestion(key: str, section_name: str, everywhere: Mapping[str, Collection[str]]) -> str:
    """What an unknown key may stand for, in its own section or another. The top level is named ""."""
    written = key.strip().lower().replace("-", "_")
    scored = [
        (max(_likeness(written, form) for form in _forms(name, home)), home == section_name, name, home)
        for home, names in everywhere.items()
        for name in names
    ]
    likeness, is_here, name, home = max(scored, key=lambda row: (row[0] + 0.1 * row[1], row[1]))
    if likeness < 0.6:
        return f"The keys are {', '.join(everywhere[section_name])}."
    if is_here:
        return f"Did you mean `{name}`?"
    where = f"indented under `{home}:`" if home else "at the top level"
    return f"It belongs {where}." if name == key else f"Did you mean `{name}`, {where}?"


def _forms(name: str, section_name: str) -> set[str]:
    return {name, name.removeprefix(f"{section_name}_"), name.removeprefix(section_name.removesuffix("config"))}


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


@dataclass(frozen=True)
class Kind:
    allowed: str
    read: Callable[[Any], Any]  # raises ValueError

    def checked(self, value: Any, source: str) -> Any:
        try:
            return self.read(value)
        except ValueError:
            raise ValueError(f"{source} is {shown(value)}, but must be {self.allowed}.") from None


def shown(value: Any) -> str:
    """A value for a message. YAML's aliases can make a short file hold a list with billions of items."""
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring, brief.maxother = 2, 200, 200
    return brief.repr(value)


def _scalar(value: Any) -> str:
    if isinstance(value, Collection) and not isinstance(value, str):
        raise ValueError
    return str(value).strip()


def as_text(value: Any) -> str:
    """The form of a value in an environment variable, as kt-kernel reads it too."""
    return value if isinstance(value, str) else json.dumps(value)


def whole_number(minimum: int) -> Kind:
    def read(value: Any) -> int:
        number = float(_scalar(value))  # people write 1e8, which YAML takes for text
        if not number.is_integer() or number < minimum:
            raise ValueError
        return int(number)

    return Kind(f"a whole number, {minimum} or more", read)


def one_of(*choices: str | int) -> Kind:
    lowered = [str(choice).lower() for choice in choices]

    def read(value: Any) -> str | int:
        text = _scalar(value).lower().removesuffix(".0")
        return choices[lowered.index("no" if text == "false" else text)]  # YAML reads a bare `no` as false

    return Kind(f"one of {', '.join(map(str, choices))}", read)


def numbered(*choices: str) -> Kind:
    """One of torch's enums, by name or by its number from 1. torch begins one such name with an underscore."""
    names, numbers = one_of(*choices), one_of(*range(1, len(choices) + 1))

    def read(value: Any) -> str:
        text = _scalar(value).removeprefix("_")
        return choices[numbers.read(text) - 1] if text[:1].isdigit() else names.read(text)

    return Kind(names.allowed, read)


def either(first: Kind, second: Kind) -> Kind:
    def read(value: Any) -> Any:
        try:
            return first.read(value)
        except ValueError:
            return second.read(value)

    return Kind(f"{first.allowed}, or {second.allowed}", read)


def _read_number(value: Any) -> float:
    if not 0 <= (number := float(_scalar(value))) < math.inf:
        raise ValueError
    return number


def _read_text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError
    return str(value)


def _read_names(value: Any) -> str:
    names = value if isinstance(value, list) else [value]
    if any(type(name) not in (str, int) for name in names):
        raise ValueError
    return ",".join(part.strip() for name in names for part in str(name).split(","))


def _read_section(value: Any) -> Mapping[Any, Any]:
    if value and not isinstance(value, Mapping):
        raise ValueError
    return value or {}


def _read_pattern(value: Any) -> str:
    try:
        return re.compile(_read_text(value)).pattern
    except re.error as error:
        raise ValueError from error


def _read_activation_policy(value: Any) -> dict[str, str]:
    policy = json.loads(value) if isinstance(value, str) else value
    if not isinstance(policy, Mapping):
        raise ValueError
    side, action = one_of("cpu", "gpu"), one_of("retain", "recompute")
    return {side.read(key): action.read(choice) for key, choice in policy.items()}


ANYTHING = Kind("anything", lambda value: value)
NAMES = Kind("a list of names, or names with commas between them", _read_names)
SECTION = Kind("a section, with its keys indented on the lines below", _read_section)
BOOLEAN = Kind("true or false", lambda value: bool(str_to_bool(_scalar(value))))
NUMBER = Kind("a number, 0 or more", _read_number)
TEXT = Kind("text", _read_text)
PATTERN = Kind("a regular expression", _read_pattern)
ACTIVATION_POLICY = Kind("a mapping from cpu and gpu to retain or recompute", _read_activation_policy)
