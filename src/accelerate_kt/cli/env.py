"""The KT lines of `accelerate env`."""

import os
from importlib.metadata import version

from accelerate.commands.config import default_config_file, load_config_from_file

from accelerate_kt.config import keys
from accelerate_kt.config.launch_file import settings_in
from accelerate_kt.config.values import as_text


def report(config_file: str | None) -> dict[str, object]:
    """Print the settings that `accelerate launch` would start from, and return them."""
    has_file = config_file is not None or os.path.isfile(default_config_file)
    from_file = settings_in(load_config_from_file(config_file)) if has_file else {}
    settings = {keys.ENABLED: False} | from_file | keys.settings_from_environment()
    print(f"- `accelerate-kt` version: {version('accelerate-kt')}")
    print("- `accelerate-kt` settings:")
    for key, value in settings.items():
        print(f"\t- {key.name}: {as_text(value)}")
    return {
        "`accelerate-kt` version": version("accelerate-kt"),
        "`accelerate-kt` settings": {key.name: value for key, value in settings.items()},
    }
