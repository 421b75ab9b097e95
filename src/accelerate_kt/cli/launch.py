"""What `accelerate launch` gains: flags and variables for KT and FSDP, and FSDP2 on CPU.

Naming the bad values in a launch file. They stop the launch only if upstream's code would fail on them.
"""

import copy
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from accelerate import utils
from torch.distributed.run import determine_local_world_size

from accelerate_kt.config import keys
from accelerate_kt.config.choice import FSDP2_DEFAULTS
from accelerate_kt.config.launch_file import Entry, LaunchFile, settings_in
from accelerate_kt.config.launch_keys import UNDER_FSDP2
from accelerate_kt.config.values import as_text
from accelerate_kt.fsdp2.cpu import lacks_accelerator
from accelerate_kt.fsdp2.settings import FREE, KEEP, PLAN_VARIABLE, read_ignored, read_plan
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.overriding import overridden

GROUP = "KTransformers Arguments"
_OTHER_BACKENDS = {"use_deepspeed": "DeepSpeed", "use_megatron_lm": "Megatron-LM", "tpu": "TPU"}


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(GROUP, "Arguments for keeping routed experts in host memory.")
    for key in keys.KEYS:
        flag = f"--{key.option}"
        if key is keys.ENABLED:
            group.add_argument(flag, dest=_dest(key), action="store_true", default=None, help=key.help)
        else:
            reader = " Only kt-kernel reads it." if key.reader == "kt-kernel" else ""
            group.add_argument(flag, dest=_dest(key), metavar="VALUE", help=key.help + reader)


def add_fsdp_flags(parser: ArgumentParser) -> None:
    (group,) = {group for group in parser._action_groups if group.title == "FSDP Arguments"}
    group.add_argument(
        "--fsdp_ignored_modules",
        "--fsdp-ignored-modules",
        dest="flag_ignored_modules",
        action="append",
        metavar="PATTERN",
        help="Modules that FSDP leaves whole: regular expressions for their whole names, separated by commas.",
    )
    group.add_argument(
        "--fsdp_plan",
        metavar="JSON",
        help=f"Maps module names, with * for a layer's number, to {FREE} or {KEEP}. Needs FSDP2.",
    )


def _fsdp_variables(args: Namespace) -> dict[str, str]:
    """Checked here, so that a bad value stops the launch before any process starts."""
    if not args.use_fsdp:
        return {}
    ignored = getattr(args, "flag_ignored_modules", None) or getattr(args, "fsdp_ignored_modules", None)
    if ignored is not None:
        args.fsdp_ignored_modules = ignored  # upstream exports it
        read_ignored(ignored)
    plan = read_plan(getattr(args, "fsdp_plan", None))
    return {PLAN_VARIABLE: as_text(plan)} if plan else {}


def _dest(key: keys.Key) -> str:
    # Not the key's name: upstream copies the launch file's entries over arguments of the same name.
    return f"flag_{key.option}"


def _settings_from_flags(args: Namespace) -> keys.Settings:
    given = {key: getattr(args, _dest(key), None) for key in keys.KEYS}
    return {key: key.read(value, f"--{key.option}") for key, value in given.items() if value is not None}


def resolve(validate: Callable[[Namespace], Any], args: Namespace) -> Any:
    """Run upstream's checks, then settle how the job starts and which variables it gets."""
    flags = _settings_from_flags(args)
    cpu_fsdp2 = args.cpu and args.use_fsdp and (str(args.fsdp_version) == "2" or keys.ENABLED in flags)
    if cpu_fsdp2:
        args.use_fsdp = False  # upstream refuses the pair
    result = validate(args)
    args, launch_file = result[0], result[1]
    args.use_fsdp |= cpu_fsdp2

    from_file, switch = settings_in(launch_file), keys.ENABLED.from_environment()
    settings = from_file | ({} if switch is None else {keys.ENABLED: switch}) | flags
    if settings.get(keys.ENABLED, False):
        settings = from_file | keys.settings_from_environment() | flags
        _choose_fsdp2(args, launch_file)
    else:
        if flags:
            announce(f"--{next(iter(flags)).option} was given, but KT is off. Add --use_kt to switch it on.")
        settings = {key: value for key, value in settings.items() if key is keys.ENABLED or key in flags}
    variables = {key.variable: as_text(value) for key, value in settings.items()} | _fsdp_variables(args)

    if args.use_fsdp and str(args.fsdp_version) == "2" and (args.cpu or args.use_cpu or lacks_accelerator()):
        variables["ACCELERATE_USE_CPU"] = "true"
        if args.mpirun_hostfile is None:
            args.cpu = False  # which would start a single process
    args.kt_variables = variables
    return result


def variables_of(args: Namespace) -> dict[str, str]:
    return getattr(args, "kt_variables", {})


def _choose_fsdp2(args: Namespace, launch_file: Any) -> None:
    for flag, backend in _OTHER_BACKENDS.items():
        if getattr(args, flag):
            raise ValueError(f"KT runs in one process or under FSDP2, not with {backend}. Remove one of the two.")
    if args.use_fsdp and str(args.fsdp_version) == "2":
        return
    given = getattr(args, "nondefault", ())
    if args.use_fsdp and ("fsdp_version" in given or getattr(launch_file, "fsdp_config", None)):
        raise ValueError(
            "KT needs FSDP2, but this launch asks for FSDP1. Pass `--fsdp_version 2`, or convert the launch file "
            "with `accelerate to-fsdp2`."
        )
    if not args.use_fsdp and args.num_processes in (None, 0, 1):
        return
    if getattr(args, "mpirun_hostfile", None) is not None:
        raise ValueError("KT with several processes cannot start through mpirun. Remove `mpirun_hostfile`.")
    args.use_fsdp, args.multi_gpu, args.fsdp_version = True, False, "2"
    args.fsdp_auto_wrap_policy = args.fsdp_auto_wrap_policy or FSDP2_DEFAULTS["FSDP_AUTO_WRAP_POLICY"]
    args.fsdp_state_dict_type = args.fsdp_state_dict_type or FSDP2_DEFAULTS["FSDP_STATE_DICT_TYPE"]
    announce(f"KT with {args.num_processes} processes needs FSDP2, so it is switched on.")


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
