"""Starts a watcher. Run by its path, because `accelerate_kt/__init__.py` would import torch."""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    package = sys.modules["accelerate_kt"] = ModuleType("accelerate_kt")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    from accelerate_kt.watchdog.monitor import main

    main(sys.argv[1])
