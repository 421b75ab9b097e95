"""Reading a launch file as people write it, and its `kt_config:` section."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from accelerate.commands.config import config_args
from accelerate.utils import ComputeEnvironment, DistributedType, SageMakerDistributedType

from accelerate_kt.config import keys, launch_keys
from accelerate_kt.config.launch_text import parse
from accelerate_kt.config.spelling import suggestion
from accelerate_kt.config.values import ANYTHING, Kind, either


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
