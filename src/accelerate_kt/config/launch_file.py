"""The `kt_config:` section of a launch file."""

from dataclasses import dataclass
from typing import Any

from accelerate.commands.config import config_args

from accelerate_kt.config import keys


@dataclass
class ClusterConfig(config_args.ClusterConfig):
    kt_config: dict[str, Any] | None = None


def settings_in(launch_file: Any) -> keys.Settings:
    section = getattr(launch_file, "kt_config", None)
    if section is None or section == {}:
        return {}
    return {keys.ENABLED: True} | keys.settings_from_mapping(section, "the launch file's `kt_config`")
