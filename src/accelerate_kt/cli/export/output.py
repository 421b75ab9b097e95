"""An output folder that appears whole or not at all."""

import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from accelerate_kt.checkpoint import atomic
from accelerate_kt.utils.paths import require_no_links


def require_new(folder: Path) -> None:
    """That also keeps it from being the source or the base."""
    if folder.is_symlink() or folder.exists():
        raise ValueError(f"{folder} already exists, and export never overwrites. Name a new folder.")


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    draft = atomic.draft_of(folder)
    require_no_links([draft.parent, draft.parent / ".lock"])
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(draft.parent / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise ValueError(f"Another export is writing {folder}. Wait for it, or name another folder.") from None
    with lock:
        yield from _drafting_alone(draft, folder)


def _drafting_alone(draft: Path, folder: Path) -> Iterator[Path]:
    shutil.rmtree(draft, ignore_errors=True)  # what a killed export left
    # Schedulers end a job with SIGTERM, which would otherwise skip the clearing up.
    handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        draft.mkdir()
        yield draft
        for file in draft.iterdir():  # safetensors makes its files private, and a server may be another user
            file.chmod(draft.stat().st_mode & 0o666)
        require_new(folder)
        atomic.publish(draft, folder, ())
    finally:
        signal.signal(signal.SIGTERM, handler)
        shutil.rmtree(draft.parent, ignore_errors=True)
