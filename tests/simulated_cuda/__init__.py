"""Simulated CUDA devices for a CPU build of torch. docs/contributing.md says what they can and cannot show.

This file does not import torch, because the simulator has to be loaded first.
"""

import os
from pathlib import Path

NAME = "Simulated GPU"
DEVICES = "SIMULATED_CUDA_DEVICES"
_FOLDER = Path(__file__).parent


def environment(devices):
    """The variables that give a Python process, and its children, so many simulated devices. 0 keeps the real ones.

    Either way the Hub's kernels are faked, and accelerate-kt need not be installed.
    """
    paths = [_FOLDER / "startup", _FOLDER.parent, _FOLDER.parents[1] / "src", os.environ.get("PYTHONPATH")]
    return {DEVICES: str(devices), "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


def device_count():
    """How many simulated devices this process has. CUDA_VISIBLE_DEVICES hides them as it hides real ones."""
    count, visible = int(os.environ.get(DEVICES, "0")), os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if visible is None else sum(index.isdigit() and int(index) < count for index in visible.split(","))
