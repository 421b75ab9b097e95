import functools
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from accelerate.commands import launch

from accelerate_kt.cli.launch import GROUP, add_flags, add_fsdp_flags, resolve, validate_with_file
from accelerate_kt.context_parallel.fsdp_settings import validate_with_fsdp2
from accelerate_kt.patching.patch import around, replace

help_groups = replace(
    launch,
    "options_to_group",
    launch.options_to_group | {"use_kt": GROUP},
    why="`accelerate launch --use_kt -h` should list the KT flags.",
    until="Never.",
)


@around(launch, "launch_command_parser", why="Adds the KT flags, and two for FSDP.", until="Never.")
def launch_command_parser(original: Callable[..., ArgumentParser], *args: Any, **kwargs: Any) -> ArgumentParser:
    parser = original(*args, **kwargs)
    add_flags(parser)
    add_fsdp_flags(parser)
    return parser


@around(
    launch,
    "_validate_launch_command",
    why="Checks the launch file, merges the KT settings, switches FSDP2 on for them, and runs it on CPU as one job.",
    until="Never.",
)
def validate_launch_command(original: Callable[..., Any], args: Namespace) -> Any:
    validate = functools.partial(resolve, functools.partial(validate_with_fsdp2, original))
    return validate_with_file(validate, args, launch)
