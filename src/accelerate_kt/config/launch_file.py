"""The text of a launch file: its values, and the line on which each key stands.

Reading a launch file as people write it, and its `kt_config:` section.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from accelerate.commands.config import config_args
from accelerate.utils import ComputeEnvironment, DistributedType, SageMakerDistributedType

from accelerate_kt.config import keys, launch_keys
from accelerate_kt.config.values import ANYTHING, Kind, either, suggestion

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


@dataclass
class ClusterConfig(config_args.ClusterConfig):
    kt_config: dict[str, Any] | None = None


class Entry(NamedTuple):
    section: str
    name: str  # with its section's prefix, as the launcher's flag has it
    value: Any
    kind: Kind
    place: str

    def read(self) -> Any:
        return self.kind.checked(self.value, f"{self.place}: `{self.name}`")


class LaunchFile:
    """`config` is what a clean file would give. A bad value stays as written, since a flag may replace it."""

    def __init__(self, path: str) -> None:
        self._text = parse(path)
        self.entries: list[Entry] = []
        self.warnings = [
            f"{path}: `{key[-1]}` is on lines {' and '.join(map(str, lines))}. Only the last counts."
            for key, lines in self._text.lines.items()
            if len(lines) > 1
        ]
        values = self._text.values
        if not isinstance(values, Mapping):
            state = "is empty" if values is None else "holds no `key: value` lines"
            raise ValueError(f"{path} {state}. It needs at least a `distributed_type`; `accelerate config` writes one.")

        environments = launch_keys.members_of(ComputeEnvironment)
        is_local = self._required("compute_environment", environments, "LOCAL_MACHINE") == "LOCAL_MACHINE"
        config_class = ClusterConfig if is_local else config_args.SageMakerConfig
        top = launch_keys.top_level(config_class, DistributedType if is_local else SageMakerDistributedType)
        self._sections = {"": top} | launch_keys.sections()
        tidy = self._tidied(values, "")
        types = top.kinds["distributed_type"]
        if "distributed_type" not in values:
            raise ValueError(f"{path} has no `distributed_type`, which must be {types.allowed}.")
        tidy["distributed_type"] = self._required("distributed_type", types, "NO")
        complete = config_class.process_config(tidy)  # which can add a key that SageMaker's class lacks
        self.config = config_class(**{key: value for key, value in complete.items() if key in top.kinds})

    def _required(self, key: str, kind: Kind, if_blank: str) -> Any:
        """A value without which the rest cannot be read."""
        value = self._text.values.get(key)
        return if_blank if value is None else Entry("", key, value, kind, self._text.place(key)).read()

    def _tidied(self, values: Mapping[Any, Any], section_name: str) -> dict[str, Any]:
        section, tidy = self._sections[section_name], {}
        for key, value in ((str(key), value) for key, value in values.items()):
            name, place = section.full_name(key), self._text.place(*filter(None, (section_name, key)))
            if name not in section.kinds:
                self._unknown(key, section_name, place)
                tidy[key] = value
            elif value is None or (value == "" and section.kinds[name] is not ANYTHING):
                is_meant = (name, value) in (("gpu_ids", ""), ("num_processes", None))  # no GPUs; as many as MPI starts
                if is_meant or section_name not in ("", "fsdp_config", "parallelism_config"):
                    tidy[key] = value  # elsewhere, naming a key has a meaning of its own
            elif not section_name and name in self._sections and isinstance(value, Mapping):
                tidy[key] = self._tidied(value, name)
            else:
                self.entries.append(Entry(section_name, name, value, section.kinds[name], place))
                tidy[key] = either(section.kinds[name], ANYTHING).read(value)
        return tidy

    def _unknown(self, key: str, section_name: str, place: str) -> None:
        section = self._sections[section_name]
        if not section.is_closed and launch_keys.is_flag(section.full_name(key)):
            return  # upstream copies a section's keys over the launcher's flags, whichever they are
        inside = f" in `{section_name}`" if section_name else ""
        hint = suggestion(key, section_name, {name: each.kinds for name, each in self._sections.items()})
        if section.is_closed:
            raise ValueError(f"{place}: unknown key `{key}`{inside}. {hint}")
        # Upstream accepts any key here, and files that have long worked hold retired ones.
        self.warnings.append(f"{place}: unknown key `{key}`{inside} is ignored. {hint}")


def settings_in(launch_file: Any) -> keys.Settings:
    section = getattr(launch_file, "kt_config", None)
    if section is None or section == {}:
        return {}
    return {keys.ENABLED: True} | keys.settings_from_mapping(section, "the launch file's `kt_config`")
