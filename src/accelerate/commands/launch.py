"""Adds the KT flags and settings to `accelerate launch`."""

import functools
from argparse import ArgumentParser, Namespace
from typing import Any

from accelerate.commands import launch

from accelerate_kt.cli.launch import GROUP, Validated, add_fsdp_flags, add_kt_flags, resolve_launch
from accelerate_kt.context_parallel.fsdp_settings import validate_with_fsdp2
from accelerate_kt.patching.patch import Original, around, replace

help_groups = replace(
    launch,
    "options_to_group",
    launch.options_to_group | {"use_kt": GROUP},
    why="`accelerate launch --use_kt -h` should list the KT flags.",
    until="Never.",
)


@around(launch, "launch_command_parser", why="Adds the KT flags, and two for FSDP.", until="Never.")
def launch_command_parser(original: Original, *args: Any, **kwargs: Any) -> ArgumentParser:
    parser = original(*args, **kwargs)
    add_kt_flags(parser)
    add_fsdp_flags(parser)
    return parser


@around(
    launch,
    "_validate_launch_command",
    why="Merges the KT settings, switches FSDP2 on for them, and runs it on CPU as one job.",
    until="Never.",
)
def validate_launch_command(original: Original, args: Namespace) -> Validated:
    return resolve_launch(functools.partial(validate_with_fsdp2, original), args)
