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

_LIBRARIES = ("transformers", "peft")


def main(arguments: list[str]) -> int:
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
        from accelerate_kt.cli.export.steps import export

        written = export(options.source, options.output, options.to, options.base, options.adapter)
    except (ValueError, OSError, ImportError, NotImplementedError, SafetensorError) as error:
        print(f"{parser.prog}: {error}\nNothing was written.", file=sys.stderr)
        return 1
    print(f"Wrote {written} to {options.output}.")
    return 0


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))
