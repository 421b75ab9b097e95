"""Kinds of setting value. Each reads what people write in YAML, flags, variables and Python."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from accelerate.utils import str_to_bool


@dataclass(frozen=True)
class Kind:
    allowed: str
    read: Callable[[Any], Any]  # raises ValueError


def as_text(value: Any) -> str:
    """The form of a value in an environment variable, as kt-kernel reads it too."""
    return value if isinstance(value, str) else json.dumps(value)


def whole_number(minimum: int) -> Kind:
    def read(value: Any) -> int:
        if (number := int(str(value))) < minimum:
            raise ValueError
        return number

    return Kind(f"a whole number, {minimum} or more", read)


def one_of(*choices: str) -> Kind:
    lowered = [choice.lower() for choice in choices]
    return Kind(f"one of {', '.join(choices)}", lambda value: choices[lowered.index(str(value).strip().lower())])


def _read_number(value: Any) -> float:
    if not 0 <= (number := float(str(value))) < math.inf:
        raise ValueError
    return number


def _read_text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError
    return str(value)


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


BOOLEAN = Kind("true or false", lambda value: bool(str_to_bool(str(value).strip())))
NUMBER = Kind("a number, 0 or more", _read_number)
TEXT = Kind("text", _read_text)
PATTERN = Kind("a regular expression", _read_pattern)
ACTIVATION_POLICY = Kind("a mapping from cpu and gpu to retain or recompute", _read_activation_policy)
