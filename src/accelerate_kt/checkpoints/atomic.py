"""Changing a folder so that a kill or a power cut leaves it as it was, or as it should become.

A new folder appears by one rename. One that exists may be a mount point, or hold other files, so it cannot be
swapped. Its new files are declared complete by one rename, then moved in. Whoever comes next finishes that move.
"""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

UNFINISHED = ".unfinished"
_REMOVED = ".removed"
_INCOMING = ".incoming-files"
_NEW = ".new"
_OUTDATED = ".outdated.json"


def draft_of(folder: Path) -> Path:
    """Where to write what `folder` is to hold. It has the same name, and lies hidden on the same file system."""
    return (folder if folder.exists() else folder.parent) / f".{folder.name}{UNFINISHED}" / folder.name


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def publish(draft: Path, folder: Path, outdated: Iterable[str]) -> None:
    """Give `folder` the draft's files. Of its own it loses the `outdated` ones, and keeps the rest."""
    _hand_over_neighbours(draft, folder.parent)
    for path in (*draft.rglob("*"), draft):
        _flush(path)
    if not folder.exists():
        draft.rename(folder)
        _flush(folder.parent)
        shutil.rmtree(draft.parent)
        return
    finish_publishing(folder)
    note = draft.parent / _OUTDATED
    note.write_text(json.dumps(sorted(set(outdated) - set(files_in(draft)))), "utf-8")
    _flush(note)
    draft.rename(draft.with_name(_NEW))
    _flush(draft.parent)
    draft.parent.rename(folder / _INCOMING)
    _flush(folder)
    finish_publishing(folder)


def _hand_over_neighbours(draft: Path, parent: Path) -> None:
    """A hook may write beside the folder that it is given."""
    for path in [path for path in draft.parent.iterdir() if path != draft and not path.name.startswith(".")]:
        for name in files_in(path) if path.is_dir() else [""]:
            (parent / path.name / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path / name, parent / path.name / name)
        shutil.rmtree(path, ignore_errors=True)


def finish_publishing(folder: Path) -> None:
    incoming = folder / _INCOMING
    if not incoming.exists():
        return
    draft = incoming / _NEW
    for name in set(json.loads((incoming / _OUTDATED).read_text("utf-8"))).intersection(files_in(folder)):
        (folder / name).unlink()
        with suppress(OSError):  # the first folder that is not empty ends it
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    moved = [folder / name for name in files_in(draft)]
    for path in moved:
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft / path.relative_to(folder)).replace(path)
    for parent in {folder, *(path.parent for path in moved)}:
        _flush(parent)
    remove(incoming)


def is_publishing(folder: Path) -> bool:
    return (folder / _INCOMING).exists()


def remove(folder: Path) -> None:
    """Half a folder is never left under its name."""
    hidden = folder.with_name(f".{folder.name}{_REMOVED}")
    shutil.rmtree(hidden, ignore_errors=True)
    shutil.rmtree(folder.rename(hidden), ignore_errors=True)


def remove_leftovers(parent: Path, pattern: str) -> None:
    """What kills have left of the folders whose names match."""
    for suffix in (UNFINISHED, _REMOVED):
        for path in parent.glob(f".{pattern}{suffix}"):
            shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    if os.name == "nt":  # which opens neither folders nor, for flushing, files to read
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if path.is_file():  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
