from argparse import Namespace
from collections.abc import Callable
from typing import Any

from accelerate.commands import env

from accelerate_kt.cli.env import report
from accelerate_kt.patching.patch import around


@around(env, "env_command", why="A bug report should show the fork's version and settings.", until="Never.")
def env_command(original: Callable[..., dict[str, Any]], args: Namespace) -> dict[str, Any]:
    return original(args) | report(args.config_file)
