"""Running real commands, away from the user's own launch file."""

import os
import subprocess
from pathlib import Path

from helpers.ranks import free_port

ROOT = Path(__file__).resolve().parents[2]
# No command here compiles a model, but importing bitsandbytes would load torch's compiler, for seconds in each rank.
DEFAULTS = {"HF_HUB_OFFLINE": "1"} | ({"TORCHDYNAMO_DISABLE": "1"} if os.environ.get("QUICK") else {})


def run(*command, cwd=None, check=True, stdin="", **variables):
    """Run a command with `variables` added to its environment, and capture its output."""
    environment = os.environ | DEFAULTS | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=environment,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def launch(folder, *arguments, **variables):
    """Run `accelerate launch` in `folder`, on CPUs unless `variables` say otherwise."""
    flags = ("--main_process_port", free_port())
    variables = {"HF_HOME": folder, "CUDA_VISIBLE_DEVICES": ""} | variables
    return run("accelerate", "launch", *flags, *arguments, cwd=folder, **variables)
