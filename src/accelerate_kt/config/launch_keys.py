"""The keys of a launch file and their kinds, taken from upstream's dataclasses, constants and argument parser."""

import dataclasses
import functools
import typing
from argparse import Action
from collections.abc import Mapping
from enum import Enum
from typing import Any

from accelerate.utils import DynamoBackend, constants

from accelerate_kt.config import keys
from accelerate_kt.config.values import ANYTHING, BOOLEAN, NAMES, SECTION, Kind, either, numbered, one_of, whole_number


@dataclasses.dataclass(frozen=True)
class Section:
    kinds: Mapping[str, Kind]
    prefix: str = ""  # which upstream adds to a key that lacks it
    is_closed: bool = False  # an unknown key is an error

    def full_name(self, key: str) -> str:
        return key if key.startswith(self.prefix.rstrip("_")) else self.prefix + key


def _gpu_ids(value: Any) -> str:
    return "all" if (ids := NAMES.read(value)).lower() == "all" else ids


_STRATEGY = numbered(*constants.FSDP_SHARDING_STRATEGY)
# Upstream's declarations say too little about these, and only the job finds out whether they are right.
_STATED = {
    "gpu_ids": Kind("all, or device numbers with commas between them", _gpu_ids),
    "fsdp_auto_wrap_policy": one_of(*constants.FSDP_AUTO_WRAP_POLICY),
    "fsdp_backward_prefetch": numbered(*constants.FSDP_BACKWARD_PREFETCH),
    "fsdp_min_num_params": whole_number(-1),  # both 0 and -1 wrap every module
    "fsdp_reshard_after_forward": either(BOOLEAN, _STRATEGY),
    "fsdp_sharding_strategy": _STRATEGY,
    "fsdp_state_dict_type": numbered(*constants.FSDP_STATE_DICT_TYPE),
    "fsdp_transformer_layer_cls_to_wrap": NAMES,
    "parallelism_config_cp_comm_strategy": one_of("allgather", "alltoall"),
}
_FSDP2_LAYOUT = one_of(*constants.FSDP2_STATE_DICT_TYPE)
UNDER_FSDP2 = {
    "fsdp_reshard_after_forward": BOOLEAN,
    "fsdp_state_dict_type": Kind(
        _FSDP2_LAYOUT.allowed, lambda value: _FSDP2_LAYOUT.read(_STATED["fsdp_state_dict_type"].read(value))
    ),
}
# No longer fields, but upstream still converts them.
_RETIRED = {"fp16": BOOLEAN, "dynamo_backend": one_of(*DynamoBackend.list())}


def top_level(config_class: type, distributed_types: type[Enum]) -> Section:
    kinds = {field.name: _kind_of_field(field) for field in dataclasses.fields(config_class)}
    if "num_processes" in kinds:  # torchrun can count them itself
        kinds["num_processes"] = either(kinds["num_processes"], one_of("auto", "cpu", "gpu"))
    return Section(kinds | _RETIRED | {"distributed_type": members_of(distributed_types)}, is_closed=True)


@functools.cache
def sections() -> dict[str, Section]:
    """Those whose keys can be listed. Megatron-LM's and FP8's have many that are not flags."""

    def starting(prefix: str) -> dict[str, Kind]:
        return {name: _kind_of_flag(name) for name in _flags() if name.startswith(prefix)}

    def unchecked(kinds: Mapping[str, Kind]) -> dict[str, Kind]:
        return {name: either(kind, ANYTHING) for name, kind in kinds.items()}

    deepspeed = {action.dest: _kind_of_flag(action.dest) for action in _groups()["DeepSpeed Arguments"]}
    return {
        "kt_config": Section({name: key.kind for name, key in keys.BY_NAME.items()}, is_closed=True),
        "fsdp_config": Section(starting("fsdp_"), prefix="fsdp_"),
        "parallelism_config": Section(starting("parallelism_config_")),
        # Files may hold more than these flags take, such as DeepSpeed's `auto` and torch's newer compile modes.
        "deepspeed_config": Section(unchecked(deepspeed)),
        "dynamo_config": Section(unchecked(starting("dynamo_")), prefix="dynamo_"),
    }


def is_flag(name: str) -> bool:
    return name in _flags() and _flags()[name].dest == name


def members_of(enum: type[Enum]) -> Kind:
    return one_of(*(member.value for member in enum))


@functools.cache
def _groups() -> dict[str, list[Action]]:
    from accelerate.commands.launch import launch_command_parser  # `import accelerate` does not load the commands

    return {group.title: group._group_actions for group in launch_command_parser()._action_groups}


@functools.cache
def _flags() -> dict[str, Action]:
    actions = [action for group in _groups().values() for action in group]
    return {option[2:]: action for action in actions for option in action.option_strings if "-" not in option[2:]}


def _kind_of_flag(name: str) -> Kind:
    action = _flags()[name]
    if name in _STATED:
        return _STATED[name]
    if action.choices:
        return one_of(*(int(choice) if choice.isdigit() else choice for choice in action.choices))
    if action.nargs == 0 or action.default in ("true", "false") or "(true|false)" in (action.help or ""):
        return BOOLEAN
    return _kind_of_type(action.type, action.default)


def _kind_of_field(field: dataclasses.Field) -> Kind:
    declared = next(iter(typing.get_args(field.type)), field.type)  # without `Optional`
    if isinstance(declared, type) and issubclass(declared, Enum):
        return members_of(declared)
    if declared is str and is_flag(field.name):
        return _kind_of_flag(field.name)
    return _kind_of_type(typing.get_origin(declared) or declared, field.default)


def _kind_of_type(declared: Any, default: Any) -> Kind:
    if declared is not int:
        return {bool: BOOLEAN, dict: SECTION}.get(declared, ANYTHING)
    if default == -1:  # which leaves the count to a flag
        return Kind(whole_number(1).allowed, either(whole_number(1), one_of(-1)).read)
    return whole_number(1 if default == 1 else 0)
