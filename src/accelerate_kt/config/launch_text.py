"""The text of a launch file: its values, and the line on which each key stands."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

KeyPath = tuple[str, ...]


class LaunchText(NamedTuple):
    path: str
    values: Any
    lines: dict[KeyPath, list[int]]  # several for a key that is repeated

    def place(self, *key: str) -> str:
        return f"{self.path}, line {self.lines[key][-1]}" if key in self.lines else self.path


def parse(path: str) -> LaunchText:
    """Read YAML or JSON. Either may have either name: Accelerate itself saves JSON under a `.yaml` name."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    # PyYAML stops at tabs that mean nothing: those in JSON, and those that end a line.
    tidy = text.replace("\t", " ") if text.lstrip().startswith("{") else re.sub(r"(?m)\t[ \t]*$", "", text)
    if Path(path).suffix.lower() == ".json":
        with suppress(json.JSONDecodeError):  # as YAML, a number such as 1e-05 would be text
            values, lines = json.loads(text), {}
            with suppress(yaml.YAMLError):
                lines = _lines(yaml.compose(tidy, yaml.SafeLoader))
            return LaunchText(path, values, lines)
    try:
        loader = yaml.SafeLoader(tidy)
        node = loader.get_single_node()
        lines = _lines(node)  # first, since building the values rewrites merged sections
        return LaunchText(path, None if node is None else loader.construct_document(node), lines)
    except yaml.YAMLError as error:
        raise ValueError(_explained(error, path, tidy)) from None


def _lines(node: yaml.Node | None, section: KeyPath = ()) -> dict[KeyPath, list[int]]:
    lines: dict[KeyPath, list[int]] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) and len(section) < 2 else ():
        if isinstance(key, yaml.ScalarNode):
            lines.setdefault((*section, key.value), []).append(key.start_mark.line + 1)
            lines |= _lines(value, (*section, key.value))
    return lines


def _explained(error: yaml.YAMLError, path: str, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{path} is not YAML or JSON text: {str(error).splitlines()[0]}."
    mark = error.problem_mark
    place = f"{path}, line {mark.line + 1}, column {mark.column + 1}"
    if text[mark.index : mark.index + 1] == "\t":
        return f"{place}: YAML allows no tab here. Use spaces."
    if (odd_space := text.find("\xa0", 0, mark.index)) >= 0:  # as text copied from a web page has
        line = text.count("\n", 0, odd_space) + 1
        return f"{place}: {error.problem}. Line {line} has a no-break space, which YAML does not take for a space."
    start = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"{place}: {error.problem}{start}. Write `key: value`, and indent the keys of a section alike."
