"""Naming the bad values in a launch file. They stop the launch only if upstream's code would fail on them."""

import copy
import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from accelerate import utils
from torch.distributed.run import determine_local_world_size

from accelerate_kt.config.launch_file import Entry, LaunchFile
from accelerate_kt.config.launch_keys import UNDER_FSDP2
from accelerate_kt.log import announce
from accelerate_kt.overriding import overridden


def validate_with_file(validate: Callable[[Namespace], Any], args: Namespace, launch: Any) -> Any:
    """Run the launcher's `validate` on the tidied launch file. `launch` is upstream's module."""
    path = args.config_file or (None if args.cpu else launch.default_config_file)
    if path is None or not os.path.isfile(path):
        return validate(args)
    file = LaunchFile(path)
    for warning in file.warnings:
        announce(warning)
    if ours := _mistakes(entry for entry in file.entries if entry.section == "kt_config"):
        raise ValueError(" ".join(ours))

    mistakes = _mistakes(file.entries)
    try:
        with overridden(launch, load_config_from_file=lambda _: file.config):
            result = validate(args)
        if args.fsdp_sync_module_states is False:
            args.fsdp_sync_module_states = "false"  # beside RAM-efficient loading, upstream starts only for the text
        if args.use_fsdp and str(args.fsdp_version) == "2":
            mistakes = _mistakes(_under_fsdp2(entry, args) for entry in file.entries)
        if mistakes and file.config.compute_environment == "LOCAL_MACHINE":
            _rehearse(copy.copy(args))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        if not mistakes:
            raise
        raise ValueError(f"{' '.join(mistakes)} The launch fails with {type(error).__name__}: {error}") from error
    for mistake in mistakes:
        announce(f"{mistake} This launch does not use it, or can run with it as written.")
    return result


def _mistakes(entries: Iterable[Entry]) -> list[str]:
    found = []
    for entry in entries:
        try:
            entry.read()
        except ValueError as error:
            found.append(str(error))
    return found


def _under_fsdp2(entry: Entry, args: Namespace) -> Entry:
    """The entry with its final value, which may have been carried over from FSDP1, and with what FSDP2 allows."""
    if entry.name not in UNDER_FSDP2:
        return entry
    value = getattr(args, entry.name)
    return entry._replace(value=value, kind=UNDER_FSDP2[entry.name], place=f"{entry.place}, under FSDP2")


def _rehearse(args: Namespace) -> None:
    """Let upstream read the settings as the launcher and then each rank will, without starting a process."""
    if args.use_deepspeed or args.tpu:
        return
    if args.cpu or not (args.use_fsdp or args.use_megatron_lm or args.multi_gpu):
        utils.prepare_simple_launcher_cmd_env(args)
        return
    variables = utils.prepare_multi_gpu_env(args)
    if determine_local_world_size(args.nproc_per_node) < 1:
        raise ValueError("there is no process to start.")
    # A RuntimeError is about this machine's devices, not about a value.
    with utils.clear_environment(), suppress(RuntimeError):
        os.environ.update(variables)
        if args.use_fsdp:
            utils.FullyShardedDataParallelPlugin()
        if args.use_parallelism_config:
            utils.ParallelismConfig()
