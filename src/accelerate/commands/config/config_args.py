import os
from collections.abc import Callable
from typing import Any

from accelerate.commands.config import config_args

from accelerate_kt.config.launch_file import ClusterConfig, LaunchFile
from accelerate_kt.patching.patch import around, replace

cluster_config = replace(
    config_args, "ClusterConfig", ClusterConfig, why="A launch file may have a `kt_config:` section.", until="Never."
)


@around(
    config_args,
    "load_config_from_file",
    why="Reads launch files as people write them, and names the line of a mistake.",
    until="Never.",
)
def load_config_from_file(original: Callable[..., Any], config_file: str | None) -> Any:
    path = config_file or config_args.default_config_file
    return LaunchFile(path).config if os.path.isfile(path) else original(config_file)
