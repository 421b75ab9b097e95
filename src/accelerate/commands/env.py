"""Adds the fork's version and settings to `accelerate env`."""

from argparse import Namespace

from accelerate.commands import env

from accelerate_kt.cli.env import report
from accelerate_kt.patching.patch import Original, around


@around(env, "env_command", why="A bug report should show the fork's version and settings.", until="Never.")
def env_command(original: Original, args: Namespace) -> dict[str, object]:
    info = original(args)
    return info | report(info["`Accelerate` configs"])
