"""Adds the KT and FSDP flags to `accelerate launch`, and decides how the job starts and which variables it gets."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from accelerate.commands.config.config_args import BaseConfig

from accelerate_kt.config import keys
from accelerate_kt.config.choice import FSDP2_DEFAULTS
from accelerate_kt.config.launch_file import settings_in
from accelerate_kt.config.values import as_text
from accelerate_kt.fsdp2.cpu import lacks_accelerator
from accelerate_kt.fsdp2.settings import FREE, KEEP, PLAN_VARIABLE, read_ignored, read_plan
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.record import record_of, update_record

Validated = tuple[Namespace, BaseConfig | None, bool]  # upstream's result: the arguments, the launch file, and a flag

GROUP = "KTransformers Arguments"
_OTHER_BACKENDS = {"use_deepspeed": "DeepSpeed", "use_megatron_lm": "Megatron-LM", "tpu": "TPU"}


def add_kt_flags(parser: ArgumentParser) -> None:
    """Add a flag for each KT setting."""
    group = parser.add_argument_group(GROUP, "Arguments for keeping routed experts in host memory.")
    for key in keys.KEYS:
        flag = f"--{key.option}"
        if key.default is False:  # a switch
            group.add_argument(flag, dest=_dest(key), action="store_true", default=None, help=key.help)
        else:
            reader = " Only kt-kernel reads it." if key.reader == "kt-kernel" else ""
            group.add_argument(flag, dest=_dest(key), metavar="VALUE", help=key.help + reader)


def add_fsdp_flags(parser: ArgumentParser) -> None:
    """Add `--fsdp_ignored_modules` and `--fsdp_plan` to upstream's FSDP group."""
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


def _dest(key: keys.Key) -> str:
    # Not the key's name: upstream copies the launch file's entries over arguments of the same name.
    return f"flag_{key.option}"


def resolve_launch(validate: Callable[[Namespace], Validated], args: Namespace) -> Validated:
    """Run upstream's `validate`, then merge the KT settings and switch FSDP2 on if they need it.

    A flag beats a variable, which beats the launch file.
    """
    given = {key: getattr(args, _dest(key), None) for key in keys.KEYS}
    flags = {key: key.read(value, f"--{key.option}") for key, value in given.items() if value is not None}
    cpu_fsdp2 = args.cpu and args.use_fsdp and (str(args.fsdp_version) == "2" or keys.ENABLED in flags)
    if cpu_fsdp2:
        args.use_fsdp = False  # upstream refuses the pair
    result = validate(args)
    args, launch_file = result[0], result[1]
    args.use_fsdp |= cpu_fsdp2
    if args.fsdp_sync_module_states is False:
        args.fsdp_sync_module_states = "false"  # beside RAM-efficient loading, upstream starts only for the text

    from_file, switch = settings_in(getattr(launch_file, "kt_config", None)), keys.ENABLED.from_environment()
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
    update_record(args, job_variables=variables)
    return result


def variables_of(args: Namespace) -> dict[str, str]:
    """Return the variables that `resolve_launch` has chosen for the job."""
    return record_of(args).get("job_variables", {})


def _choose_fsdp2(args: Namespace, launch_file: BaseConfig | None) -> None:
    """Switch FSDP2 on for a KT job with several processes, and refuse any other backend."""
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


def _fsdp_variables(args: Namespace) -> dict[str, str]:
    """Check our two FSDP settings before any process starts, and return the variable that upstream does not export."""
    if not args.use_fsdp:
        return {}
    ignored = getattr(args, "flag_ignored_modules", None) or getattr(args, "fsdp_ignored_modules", None)
    if ignored is not None:
        args.fsdp_ignored_modules = ignored  # upstream exports it
        read_ignored(ignored)
    plan = read_plan(getattr(args, "fsdp_plan", None))
    return {PLAN_VARIABLE: as_text(plan)} if plan else {}
