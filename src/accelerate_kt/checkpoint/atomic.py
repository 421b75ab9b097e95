"""Changing a folder so that a kill or a power cut leaves it as it was, or as it should become.

A new folder appears by one rename. One that exists may be a mount point, or hold other files, so it cannot be
swapped. Its new files are declared complete by one rename, then moved in. Whoever comes next finishes that move.
"""

import functools
import json
import operator
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from accelerate_kt.utils.paths import require_no_links

UNFINISHED = ".unfinished"
_REMOVED = ".removed"
_INCOMING = ".incoming-files"
_NEW = ".new"
_OUTDATED = ".outdated.json"


def draft_of(folder: Path) -> Path:
    """Where to write what `folder` is to hold. It has the same name, and lies hidden on the same file system."""
    return (folder if folder.exists() else folder.parent) / f".{folder.name}{UNFINISHED}" / folder.name


def make_draft(draft: Path) -> None:
    """Make the folder. Where it is to replace files, whose permissions it gets later, only the user can enter it."""
    require_no_links([draft.parent, draft])
    draft.mkdir(parents=True, exist_ok=True)
    if draft.parent.parent.name == draft.name:
        with suppress(OSError):  # not every file system has modes
            draft.parent.chmod(0o700)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def publish(draft: Path, folder: Path, outdated: Iterable[str]) -> None:
    """Give `folder` the draft's files. Of its own it loses the `outdated` ones, and keeps the rest."""
    _hand_over_neighbors(draft, folder.parent)
    for path in (*draft.rglob("*"), draft):
        _flush(path)
    if not folder.exists():
        draft.rename(folder)
        _flush(folder.parent)
        shutil.rmtree(draft.parent)
        return
    finish_publishing(folder)
    _require_movable(draft, folder)
    gone = sorted(set(outdated) - set(files_in(draft)))
    _keep_permissions(draft, folder, gone)
    note = draft.parent / _OUTDATED
    note.write_text(json.dumps(gone), "utf-8")
    _flush(note)
    draft.rename(draft.with_name(_NEW))
    _flush(draft.parent)
    draft.parent.rename(folder / _INCOMING)
    _flush(folder)
    finish_publishing(folder)


def _require_movable(draft: Path, folder: Path) -> None:
    require_no_links([draft, *draft.rglob("*")])
    require_no_links({folder / parent for name in files_in(draft) for parent in Path(name).parents[:-1]})


def _keep_permissions(draft: Path, folder: Path, gone: list[str]) -> None:
    """A file gets those of the one that it replaces. One with a new name is no more open than the old ones were."""
    names = files_in(draft)
    modes = [(folder / name).stat().st_mode for name in (*names, *gone) if (folder / name).is_file()]
    allowed = functools.reduce(operator.or_, modes, stat.S_IRWXU) if modes else -1
    for name in names:
        if (folder / name).is_file():
            inherit_permissions(draft / name, folder / name)
        else:
            _set_mode(draft / name, (draft / name).stat().st_mode & allowed)


def inherit_permissions(new: Path, old: Path) -> None:
    status = old.stat()
    mode = status.st_mode
    if new.stat().st_gid != status.st_gid:
        try:
            os.chown(new, -1, status.st_gid)
        except OSError:  # then the rights would go to another group
            mode &= ~stat.S_IRWXG
    _set_mode(new, mode)


def _set_mode(path: Path, mode: int) -> None:
    if path.stat().st_mode & 0o777 != mode & 0o777:  # a file system without modes refuses even to keep one
        path.chmod(mode & 0o777)


def _hand_over_neighbors(draft: Path, parent: Path) -> None:
    """A hook may write beside the folder that it is given."""
    for path in [path for path in draft.parent.iterdir() if path != draft and not path.name.startswith(".")]:
        for name in files_in(path) if path.is_dir() else [""]:
            (parent / path.name / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path / name, parent / path.name / name)
        shutil.rmtree(path, ignore_errors=True)


def finish_publishing(folder: Path) -> None:
    incoming = folder / _INCOMING
    require_no_links([incoming])
    if not incoming.exists():
        return
    draft = incoming / _NEW
    require_no_links([incoming / _OUTDATED])
    _require_movable(draft, folder)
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
