"""Lets a launch file have a `kt_config:` section, and reads it as people write it."""

import os

from accelerate.commands.config import config_args

from accelerate_kt.config.launch_file import ClusterConfig, load_launch_file
from accelerate_kt.patching.patch import Original, around, replace

cluster_config = replace(
    config_args, "ClusterConfig", ClusterConfig, why="A launch file may have a `kt_config:` section.", until="Never."
)


@around(
    config_args,
    "load_config_from_file",
    why="Reads launch files as people write them, checks `kt_config`, and gives hints for misspelled keys.",
    until="Never.",
)
def load_config_from_file(original: Original, config_file: str | None) -> config_args.BaseConfig:
    path = config_file or config_args.default_config_file
    return load_launch_file(path) if os.path.isfile(path) else original(config_file)
