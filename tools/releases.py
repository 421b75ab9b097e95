"""Upstream's releases: which we support, and their files, fetched once into a cache outside the repository."""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP = (sys.executable, "-m", "pip")


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accelerate-kt"


def parse_tag(text: str) -> str:
    """Turn `v1.16.0`, `1.16.0` or `latest` into a version such as `1.16.0`."""
    if text == "latest":
        return published()[-1]
    if not (match := re.fullmatch(r"v?(\d+\.\d+\.\d+)", text.strip())):
        raise SystemExit(f"{text!r} is not a release of Accelerate. Give one such as TAG={base_tag()}, or TAG=latest.")
    return match[1]


def numbers(tag: str) -> tuple[int, ...]:
    return tuple(int(part) for part in tag.split("."))


def base_tag(root: Path = ROOT) -> str:
    """Return the release of Accelerate that the fork is based on, which our version is named after."""
    return re.findall(r"^version = (\S+)\.post\d+$", (root / "setup.cfg").read_text("utf-8"), re.MULTILINE)[0]


def published() -> list[str]:
    """List Accelerate's releases on the package index, oldest first, without pre-releases."""
    listing = _pip("index", "versions", "accelerate")
    return sorted(set(re.findall(r"(?<![\w.])\d+\.\d+\.\d+(?![\w.])", listing)), key=numbers)


def wheel(tag: str) -> Path:
    """Return the cached wheel of Accelerate `tag`."""
    return _download(tag, "--only-binary", ".whl")


def unpack_source(tag: str, folder: Path) -> Path:
    """Unpack the source distribution of Accelerate `tag` in `folder`, and return its root."""
    with tarfile.open(_download(tag, "--no-binary", ".tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"accelerate-{tag}"


def _download(tag: str, kind: str, suffix: str) -> Path:
    folder = cache() / tag
    if not any(folder.glob(f"*{suffix}")):
        cache().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache()) as partial:  # so that the cache never holds half a file
            options = ("--no-deps", "--no-build-isolation", kind, "accelerate", "--dest", partial)
            _pip("download", *options, f"accelerate=={tag}")
            folder.mkdir(exist_ok=True)
            for file in Path(partial).iterdir():
                file.replace(folder / file.name)
    return next(folder.glob(f"*{suffix}"))


def _pip(*arguments: str) -> str:
    result = subprocess.run([*PIP, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"`pip {' '.join(arguments)}` failed:\n{result.stderr}")
    return result.stdout
