"""One export, from start to end."""

import functools
from collections.abc import Callable
from pathlib import Path

from accelerate_kt.cli.export import output
from accelerate_kt.cli.export.adapter import write_peft
from accelerate_kt.cli.export.base import open_base
from accelerate_kt.cli.export.merged import write_merged
from accelerate_kt.cli.export.served import write_served
from accelerate_kt.cli.export.servers import SERVERS
from accelerate_kt.cli.export.source import open_source
from accelerate_kt.cli.export.update import Update, read_update
from accelerate_kt.utils.log import announce

_WRITERS: dict[str, Callable[[Update, Path], str]] = {"merged": write_merged, "peft": write_peft} | {
    name: functools.partial(write_served, server) for name, server in SERVERS.items()
}


def export(path: Path, folder: Path, to: str, base: str | None, adapter: str | None) -> str:
    """Returns what was written, in words."""
    output.require_new(folder)
    source = open_source(path, adapter)
    if (name := base or source.base) is None:
        raise ValueError(f"{source.folder} does not say which model it trained on. Give that as --base.")
    is_recorded = source.base is not None and Path(name).resolve() == Path(source.base).resolve()
    update = read_update(source, open_base(name, (source.adapter or {}).get("revision") if is_recorded else None))
    if source.base and not is_recorded and not source.left_out:
        announce(f"It trained on {source.base}. Names and shapes fit {name} too, but its values cannot be checked.")
    with output.drafting(folder) as draft:
        return _WRITERS[to](update, draft)
