"""Temporary virtual environments. They link to this one's torch and other dependencies, so they take seconds."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tools import releases
from tools.releases import ROOT

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TPU_SKIP_MDS_QUERY": "1"}
# Variables that would change what is being tested.
_NOT_INHERITED = ("ACCELERATE_", "FSDP_", "PYTHONPATH", "PYTEST_", "RUN_SLOW")


class Outcome(NamedTuple):
    status: str  # passed, skipped or failed
    reason: str


class Environment:
    """A virtual environment with this one's packages, except Accelerate, the fork and the prefixes in `without`."""

    def __init__(self, folder: Path, without: Iterable[str] = ()) -> None:
        self.folder = folder
        self.log = ""  # of the latest pytest run
        venv.create(folder / "venv", symlinks=True)
        self.python = folder / "venv" / "bin" / "python"
        self.packages = next(folder.glob("venv/lib/*/site-packages"))
        # Outside the environment's prefix, where pip refuses to uninstall anything. dill goes by the name to tell a
        # library from the user's code.
        borrowed = folder / "borrowed" / "site-packages"
        borrowed.mkdir(parents=True)
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "accelerate" not in entry.name and not entry.name.startswith(tuple(without)):
                (borrowed / entry.name).symlink_to(entry)
        (self.packages / "borrowed.pth").write_text(f"{borrowed}\n{ROOT / 'tools' / 'inside'}\n")

    def install(self, *arguments: str | Path) -> None:
        """Run `pip install` without dependencies."""
        options = ("--quiet", "--no-deps", "--no-build-isolation", "--no-warn-script-location")
        result = self.run("-m", "pip", "install", *options, *arguments)
        if result.returncode:
            raise SystemExit(result.stdout + result.stderr)

    def run(self, *arguments: str | Path, cwd: Path | None = None, **variables: str) -> subprocess.CompletedProcess:
        """Run the environment's Python, and capture its output."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        path = os.pathsep.join([str(self.python.parent), os.environ["PATH"]])
        return subprocess.run(
            [self.python, *arguments],
            cwd=cwd or self.folder,
            env=inherited | {"PATH": path} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    def pytest(self, *arguments: str, cwd: Path, **variables: str) -> dict[str, Outcome]:
        """Run tests offline and return their outcomes. A run that ends early is a failure named `pytest`."""
        file = self.folder / "outcomes.json"
        file.unlink(missing_ok=True)
        guard = self.packages / "loopback_only.pth"
        guard.write_text("import loopback_only; loopback_only.enforce()\n")
        try:
            plugins = ("-p", "record_outcomes", "-p", "no:cacheprovider", f"--outcomes={file}")
            variables |= OFFLINE | {"HF_HOME": str(self.folder / "hub")}
            result = self.run("-m", "pytest", *plugins, *arguments, cwd=cwd, **variables)
        finally:
            guard.unlink()
        self.log = result.stdout + result.stderr
        recorded = json.loads(file.read_text("utf-8")) if file.exists() else {}
        outcomes = {test: Outcome(*outcome) for test, outcome in recorded.items()}
        if not outcomes or (result.returncode not in (0, 1) and not with_status(outcomes, "failed")):
            outcomes["pytest"] = Outcome("failed", f"It ended with status {result.returncode}: {self.log[-500:]}")
        return outcomes


def with_status(outcomes: dict[str, Outcome], status: str) -> list[str]:
    return [test for test, outcome in outcomes.items() if outcome.status == status]


def copy_package(folder: Path) -> Path:
    """Copy what pip needs of this checkout into `folder`, since a build leaves files behind."""
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def stock(folder: Path, tag: str) -> Environment:
    """Build an environment with unpatched Accelerate `tag`."""
    environment = Environment(folder)
    environment.install(releases.wheel(tag))
    return environment


def fork(folder: Path, tag: str, package: Path | None = None) -> Environment:
    """Build an environment with Accelerate `tag` and the fork, from `package` or else from this checkout."""
    environment = Environment(folder)
    environment.install(releases.wheel(tag), package or copy_package(folder / "package"))
    return environment


def require_active(environment: Environment) -> None:
    """Exit unless the patches are applied in `environment`, where stock would otherwise be compared with itself."""
    result = environment.run("-c", "import accelerate.utils; accelerate.utils.KTransformersPlugin")
    if result.returncode:
        raise SystemExit(f"The fork is not active on this release. `make rebase` tries a new one.\n{result.stderr}")
