"""Reads a launch file as people write it, checks its `kt_config:` section, and gives hints for misspelled keys.

Of upstream's values it converts only those that upstream would misread, such as a quoted "false". It refuses none
that stock Accelerate runs.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from accelerate.commands.config import config_args
from accelerate.utils import ComputeEnvironment, DistributedType, DynamoBackend, PrecisionType, SageMakerDistributedType
from accelerate.utils.constants import TORCH_DYNAMO_MODES

from accelerate_kt.config import keys
from accelerate_kt.config.values import BOOLEAN, NAMES, SECTION, Kind, either, one_of, suggestion, whole_number
from accelerate_kt.utils.log import announce

Lines = dict[tuple[str, ...], list[int]]  # where each `(key,)` or `(section, key)` stands; several lines if repeated

_TOP = ""  # the name of the top level, as a section
_PREFIXES = {"fsdp_config": "fsdp_", "dynamo_config": "dynamo_"}  # which upstream adds to a key that lacks it
_RETIRED = ("fp16", "dynamo_backend")  # no longer fields, but upstream still converts them

# Upstream uses these values just as YAML typed them. It would take "false" for true, and fail on "2" or a bare `no`.
_BOOLEANS = """debug downcast_bf16 enable_cpu_affinity fp16 parallelism_config_sp_seq_length_is_variable same_network
tpu_use_cluster tpu_use_sudo use_cpu zero3_save_16bit_model"""
_NUMBERS = "fsdp_min_num_params fsdp_version machine_rank main_process_port num_machines"
_SIZES = [f"parallelism_config_{name}_size" for name in ("cp", "dp_replicate", "dp_shard", "sp", "tp")]
_CONVERSIONS: dict[str, Kind[object]] = {
    **dict.fromkeys(_BOOLEANS.split(), BOOLEAN),
    **dict.fromkeys([*_NUMBERS.split(), *_SIZES], whole_number(-1)),
    "compute_environment": one_of(*(each.value for each in ComputeEnvironment)),
    "distributed_type": one_of(*{each.value: None for each in (*DistributedType, *SageMakerDistributedType)}),
    "dynamo_backend": one_of(*DynamoBackend.list()),
    "dynamo_mode": one_of(*TORCH_DYNAMO_MODES, "max-autotune-no-cudagraphs"),
    "fsdp_transformer_layer_cls_to_wrap": NAMES,
    "gpu_ids": either(one_of("all"), NAMES),
    "mixed_precision": one_of(*PrecisionType.list()),
    "num_processes": either(whole_number(-1), one_of("auto", "cpu", "gpu")),
    "parallelism_config_cp_backend": one_of("torch"),
    "parallelism_config_sp_backend": one_of("deepspeed"),
    "parallelism_config_cp_comm_strategy": one_of("allgather", "alltoall"),
}


@dataclasses.dataclass
class ClusterConfig(config_args.ClusterConfig):
    """Upstream's launch settings, and the `kt_config:` section."""

    kt_config: dict[str, object] | None = None


def settings_in(section: object) -> keys.Settings:
    """Return the settings of a launch file's `kt_config:` section. Any key in it switches KT on."""
    if section is None or section == {}:
        return {}
    return {keys.ENABLED: True} | keys.settings_from_mapping(section, "the launch file's `kt_config`")


def load_launch_file(path: str) -> config_args.BaseConfig:
    """Read a launch file into upstream's settings. Warn of what they would ignore or misread."""
    values, lines = _parse(path)
    if not isinstance(values, Mapping):
        state = "is empty" if values is None else "holds no `key: value` lines"
        raise ValueError(f"{path} {state}. It needs at least a `distributed_type`; `accelerate config` writes one.")
    for key, numbers in lines.items():
        if len(numbers) > 1:
            announce(f"{path}: `{key[-1]}` is on lines {' and '.join(map(str, numbers))}. Only the last counts.")
    environment = values.get("compute_environment")
    is_sagemaker = isinstance(environment, str) and environment.strip().upper() == "AMAZON_SAGEMAKER"
    config_class = config_args.SageMakerConfig if is_sagemaker else ClusterConfig
    fields = [field.name for field in dataclasses.fields(config_class)]
    reader = _SectionReader(path, lines, {_TOP: [*fields, *_RETIRED]} | _section_keys())
    blank_type = {"distributed_type": "NO"} if "distributed_type" in values else {}
    complete = config_class.process_config(blank_type | reader.read(_TOP, values))
    return config_class(**{key: value for key, value in complete.items() if key in fields})  # SageMaker's has fewer


@dataclasses.dataclass
class _SectionReader:
    path: str
    lines: Lines
    known: Mapping[str, Collection[str]]  # the keys of each section

    def read(self, section: str, values: Mapping[object, object]) -> dict[str, object]:
        """Return a section's values in the types that upstream expects, without the keys that were left blank."""
        result: dict[str, object] = {}
        for key, value in ((str(key), value) for key, value in values.items()):
            prefix = _PREFIXES.get(section, "")
            name = key if key.startswith(prefix.rstrip("_")) else prefix + key
            numbers = self.lines.get((section, key) if section else (key,))
            place = f"{self.path}, line {numbers[-1]}" if numbers else self.path
            source = f"{place}: `{name}`"
            if name not in self.known[section]:
                self._report_unknown(section, key, name, place)
                result[key] = value
            elif section == "kt_config":
                result[key] = None if value is None else keys.BY_NAME[key].read(value, source)
            elif _is_left_blank(section, name, value):
                continue
            elif name in self.known and isinstance(value, Mapping):
                result[key] = self.read(name, value)
            else:
                result[key] = _converted(name, value, source)
        return result

    def _report_unknown(self, section: str, key: str, name: str, place: str) -> None:
        is_strict = section in (_TOP, "kt_config")
        if not is_strict and name in _launcher_arguments():
            return  # upstream copies a section's keys over the launcher's arguments, whichever they are
        unknown = f"{place}: unknown key `{key}`" + (f" in `{section}`" if section else "")
        hint = suggestion(key, section, self.known)
        if is_strict:
            raise ValueError(f"{unknown}. {hint}")
        announce(f"{unknown} is ignored. {hint}")  # as upstream does, and files that have long worked hold retired keys


def _is_left_blank(section: str, name: str, value: object) -> bool:
    """Whether a key has no value, and is better left out. In other sections, naming a key has a meaning of its own."""
    is_meant = (name, value) in (("gpu_ids", ""), ("num_processes", None))  # no GPUs; as many as MPI starts
    is_blank = value is None or (value == "" and (section != _TOP or name in _CONVERSIONS))
    return is_blank and not is_meant and section in (_TOP, "fsdp_config", "parallelism_config")


def _converted(name: str, value: object, source: str) -> object:
    """Convert a value to its type. Most that do not fit stay as they are, since a flag may replace them."""
    kind = SECTION if name.endswith("_config") else _CONVERSIONS.get(name)
    try:
        return value if kind is None or value is None else kind.checked(value, source)
    except ValueError as error:
        if name in ("compute_environment", "distributed_type", "kt_config"):  # these decide how the rest is read
            raise
        announce(f"{error} It is passed on as written.")
        return value


@functools.cache
def _launcher_arguments() -> dict[str, str | None]:
    """Map the name of each argument of `accelerate launch` to the title of its group."""
    from accelerate.commands.launch import launch_command_parser  # `import accelerate` does not load the commands

    groups = launch_command_parser()._action_groups
    return {action.dest: group.title for group in groups for action in group._group_actions}


def _section_keys() -> dict[str, Collection[str]]:
    """List the keys of the sections that get hints. Megatron-LM's and FP8's have many that are not arguments."""
    arguments = _launcher_arguments()
    return {
        "kt_config": keys.BY_NAME,
        "fsdp_config": [*(name for name in arguments if name.startswith("fsdp_")), "fsdp_ignored_modules"],
        "parallelism_config": [name for name in arguments if name.startswith("parallelism_config_")],
        "deepspeed_config": [name for name, group in arguments.items() if group == "DeepSpeed Arguments"],
        "dynamo_config": [name for name in arguments if name.startswith("dynamo_")],
    }


def _parse(path: str) -> tuple[Any, Lines]:
    """Read YAML or JSON. Either may have either name: Accelerate itself saves JSON under a `.yaml` name."""
    file = Path(path)
    try:
        text = file.read_text(json.detect_encoding(file.read_bytes()))  # UTF-8 or UTF-16, with or without a BOM
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    # PyYAML stops at tabs that mean nothing: those in JSON, and those that end a line.
    tidy = text.replace("\t", " ") if text.lstrip().startswith("{") else re.sub(r"(?m)\t[ \t]*$", "", text)
    lines: Lines = {}
    with suppress(yaml.YAMLError):
        lines = _key_lines(yaml.compose(tidy, yaml.SafeLoader))
    if file.suffix.lower() == ".json":
        with suppress(json.JSONDecodeError):  # as YAML, a number such as 1e-05 would be text
            return json.loads(text), lines
    try:
        return yaml.safe_load(tidy), lines
    except yaml.YAMLError as error:
        raise ValueError(_explain(error, path, tidy)) from None


def _key_lines(node: yaml.Node | None, section: tuple[str, ...] = ()) -> Lines:
    lines: Lines = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) and len(section) < 2 else ():
        if isinstance(key, yaml.ScalarNode):
            lines.setdefault((*section, key.value), []).append(key.start_mark.line + 1)
            lines |= _key_lines(value, (*section, key.value))
    return lines


def _explain(error: yaml.YAMLError, path: str, text: str) -> str:
    """Say where the syntax breaks, and name the two causes that an editor does not show."""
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
