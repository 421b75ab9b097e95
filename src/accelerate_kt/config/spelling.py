"""Suggesting the real key for a misspelt one."""

import difflib
from collections.abc import Collection, Mapping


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
