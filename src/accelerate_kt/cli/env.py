"""The KT lines of `accelerate env`."""

from importlib.metadata import version

from accelerate_kt.config import keys
from accelerate_kt.config.launch_file import settings_in
from accelerate_kt.config.values import as_text


def report(launch_file: object) -> dict[str, object]:
    """Print the settings that `accelerate launch` would start from, and return them.

    `launch_file` is what upstream reports: the file's values, or a text if there is none.
    """
    from_file = settings_in(launch_file.get("kt_config")) if isinstance(launch_file, dict) else {}
    settings = {keys.ENABLED: False} | from_file | keys.settings_from_environment()
    print(f"- `accelerate-kt` version: {version('accelerate-kt')}")
    print("- `accelerate-kt` settings:")
    for key, value in settings.items():
        print(f"\t- {key.name}: {as_text(value)}")
    return {
        "`accelerate-kt` version": version("accelerate-kt"),
        "`accelerate-kt` settings": {key.name: value for key, value in settings.items()},
    }
