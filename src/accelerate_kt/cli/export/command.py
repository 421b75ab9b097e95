"""Turn a checkpoint or an adapter into a merged model, a PEFT adapter, or an adapter for a server."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from safetensors import SafetensorError

from accelerate_kt.cli.export.servers import SERVERS
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.utils.log import announce

_LIBRARIES = ("transformers", "peft")


def main(arguments: list[str]) -> int:
    """Run `accelerate-kt export`, and return its exit status."""
    parser = argparse.ArgumentParser(prog="accelerate-kt export", description=__doc__)
    parser.add_argument("source", type=_path, help="an adapter, a checkpoint, or a run's folder for its latest one")
    parser.add_argument("output", type=_path, help="a folder that does not exist yet")
    parser.add_argument("--to", choices=["merged", "peft", *SERVERS], default="merged", help="default: merged")
    parser.add_argument("--base", help="the folder or Hub name of the model that was trained; default: as recorded")
    parser.add_argument("--adapter", metavar="NAME", help="which adapter, if there are several")
    options = parser.parse_args(arguments)
    try:
        if not all(map(importlib.util.find_spec, _LIBRARIES)):
            raise ValueError('It needs Transformers and PEFT. In the clone, run: pip install ".[transformers]"')
        for library in _LIBRARIES:
            importlib.import_module(library)
        require(Feature.EXPORT)
        written = export(options.source, options.output, options.to, options.base, options.adapter)
    except (ValueError, OSError, ImportError, NotImplementedError, SafetensorError) as error:
        print(f"{parser.prog}: {error}\nNothing was written.", file=sys.stderr)
        return 1
    print(f"Wrote {written} to {options.output}.")
    return 0


def export(path: Path, folder: Path, to: str, base: str | None, adapter: str | None) -> str:
    """Export the weights in `path` to the new `folder`, and return a description of what was written."""
    # Imported here, so that `--help` does not wait for Transformers and PEFT.
    from accelerate_kt.cli.export.adapters import write_peft, write_served
    from accelerate_kt.cli.export.base import open_base
    from accelerate_kt.cli.export.files import drafting, require_new
    from accelerate_kt.cli.export.merged import write_merged
    from accelerate_kt.cli.export.source import open_source
    from accelerate_kt.cli.export.update import read_update

    require_new(folder)
    source = open_source(path, adapter)
    if (name := base or source.base) is None:
        raise ValueError(f"{source.folder} does not say which model it trained on. Give that as --base.")
    is_recorded = source.base is not None and Path(name).resolve() == Path(source.base).resolve()
    update = read_update(source, open_base(name, (source.adapter or {}).get("revision") if is_recorded else None))
    if source.base and not is_recorded and not source.left_out:
        announce(f"It trained on {source.base}. Names and shapes fit {name} too, but its values cannot be checked.")
    with drafting(folder) as draft:
        if to == "merged":
            return write_merged(update, draft)
        return write_peft(update, draft) if to == "peft" else write_served(SERVERS[to], update, draft)


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))
