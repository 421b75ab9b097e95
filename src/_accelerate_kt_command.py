"""The `accelerate-kt` command. It lives outside the package, whose import fails when Accelerate's does."""

import argparse
import importlib
import sys

# Each module has a `main(arguments) -> int`, and is imported only when its subcommand is chosen.
SUBCOMMANDS = {
    "doctor": ("accelerate_kt_doctor", "check this environment, and print the commands that repair it"),
    "export": ("accelerate_kt.cli.export.command", "turn a checkpoint or an adapter into what a server loads"),
    "estimate": ("accelerate_kt.cli.estimate.command", "say how much memory a job needs, and what fits this machine"),
}


def main() -> int:
    """Run the chosen subcommand, and return its exit status."""
    parser = argparse.ArgumentParser(prog="accelerate-kt", description="The commands of accelerate-kt.")
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, (_, summary) in SUBCOMMANDS.items():
        subparsers.add_parser(name, help=summary)
    module, _ = SUBCOMMANDS[parser.parse_args(sys.argv[1:2]).subcommand]
    return importlib.import_module(module).main(sys.argv[2:])
