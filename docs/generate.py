"""Rewrites the tables of docs/settings.md from the table of keys. Run it with `make docs`."""

from pathlib import Path

from accelerate_kt.config.keys import KEYS
from accelerate_kt.config.values import as_text

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- `make docs` writes the rest of this page. -->\n"
KERNEL_NOTE = """\
These are checked and exported for kt-kernel, which sets their defaults. Our engine ignores them, and says so.
In particular `kt_lora_rank` adds no adapter: on our engine, adapters come from PEFT's `LoraConfig`.

"""


def table(keys):
    rows = ["| Key | Flag | Variable | Value | Meaning |", "|---|---|---|---|---|"]
    for key in keys:
        names = " or ".join(f"`{name}`" for name in (key.name, *key.aliases))
        default = "" if key.default is None else f"; default {as_text(key.default)}"
        rows.append(f"| {names} | `--{key.option}` | `{key.variable}` | {key.kind.allowed}{default} | {key.help} |")
    return "\n".join(rows) + "\n"


def page():
    ours, kernel = ([key for key in KEYS if (key.reader == "kt-kernel") is wanted] for wanted in (False, True))
    written = PAGE.read_text("utf-8").split(MARK)[0]
    return (
        f"{written}{MARK}\n## Keys\n\n{table(ours)}\n## Keys that only kt-kernel reads\n\n{KERNEL_NOTE}{table(kernel)}"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
