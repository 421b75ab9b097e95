"""Stopping a launch for the bad values in its launch file. One that the launch does not use only gets a warning."""

import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from accelerate.commands.to_fsdp2 import ARGUMENT_KEY_MAPPING

from accelerate_kt.config.launch_file import Entry, LaunchFile
from accelerate_kt.config.launch_keys import UNDER_FSDP2
from accelerate_kt.log import announce
from accelerate_kt.overriding import overridden

# FSDP2 drops `fsdp_backward_prefetch` too, but only after reading it.
_FSDP1_ONLY = {old for old, new in ARGUMENT_KEY_MAPPING.items() if new != old} - {"fsdp_backward_prefetch"}


def validate_with_file(validate: Callable[[Namespace], Any], args: Namespace, launch: Any) -> Any:
    """`launch` is upstream's module."""
    path = args.config_file or (None if args.cpu else launch.default_config_file)
    if path is None or not os.path.isfile(path):
        return validate(args)
    file = LaunchFile(path)
    for warning in file.warnings:
        announce(warning)

    # `validate` would trip over a bad value, but it is also what settles whether the job runs under FSDP.
    for_fsdp = [entry for entry in file.entries if entry.name.startswith("fsdp_") and entry.name != "fsdp_version"]
    for entry in file.entries:
        if entry not in for_fsdp:
            _check(entry, args, _is_used(entry, args, file.config))
    with overridden(launch, load_config_from_file=lambda _: file.config):
        result = validate(args)
    is_fsdp2 = args.use_fsdp and str(args.fsdp_version) == "2"
    for entry in for_fsdp:
        if is_fsdp2 and entry.name in UNDER_FSDP2 and not _is_replaced(entry, args):
            UNDER_FSDP2[entry.name].checked(getattr(args, entry.name), f"{entry.place}: under FSDP2, `{entry.name}`")
        unused = _FSDP1_ONLY if is_fsdp2 else {"fsdp_reshard_after_forward"}
        _check(entry, args, args.use_fsdp and entry.name not in unused)
    if args.fsdp_sync_module_states is False:
        args.fsdp_sync_module_states = "false"  # beside RAM-efficient loading, upstream starts only for the text
    return result


def _is_used(entry: Entry, args: Namespace, config: Any) -> bool:
    if entry.section == "kt_config":
        return True
    if entry.name == "machine_rank":
        return (args.num_machines or config.num_machines) != 1 and getattr(config, "rdzv_backend", None) != "c10d"
    if entry.name == "main_process_port":
        return config.distributed_type != "NO" or (args.num_processes or 1) > 1
    return entry.value != 0 or config.distributed_type != "NO"  # one plain process starts whatever the counts are


def _is_replaced(entry: Entry, args: Namespace) -> bool:
    return entry.name in getattr(args, "nondefault", ())  # upstream's record of the flags that were given


def _check(entry: Entry, args: Namespace, is_used: bool) -> None:
    try:
        entry.read()
    except ValueError as error:
        is_nothing = entry.value == "None" and entry.section != "kt_config"  # Python's word, which YAML takes for text
        if is_used and not (is_nothing or _is_replaced(entry, args)):
            raise
        announce(f"{error} {'It is passed on as written' if is_nothing else 'This launch does not use it'}.")
