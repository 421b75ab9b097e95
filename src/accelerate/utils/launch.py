from argparse import Namespace
from collections.abc import Callable
from typing import Any

from accelerate.utils import launch

from accelerate_kt.cli.launch import variables_of
from accelerate_kt.patching.patch import around

WHY = "Hands the job its KT variables, without changing the launcher's own environment."


@around(launch, "prepare_simple_launcher_cmd_env", why=WHY, until="Never.")
def simple_environment(original: Callable[..., Any], args: Namespace) -> tuple[list[str], dict[str, str]]:
    command, environment = original(args)
    return command, environment | variables_of(args)


@around(launch, "prepare_multi_gpu_env", why=WHY, until="Never.")
def distributed_environment(original: Callable[..., dict[str, str]], args: Namespace) -> dict[str, str]:
    return original(args) | variables_of(args)
