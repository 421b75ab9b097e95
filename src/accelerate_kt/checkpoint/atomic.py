"""Atomic updates of a folder: a kill or a power cut leaves it as it was, or as it should become.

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
    """Return the hidden folder in which to write `folder`'s new files. It has the same name and file system."""
    return (folder if folder.exists() else folder.parent) / f".{folder.name}{UNFINISHED}" / folder.name


def make_draft(draft: Path) -> None:
    """Create a draft. One that will replace files is private to the user, since it gets their permissions later."""
    require_no_links([draft.parent, draft])
    draft.mkdir(parents=True, exist_ok=True)
    if draft.parent.parent.name == draft.name:
        with suppress(OSError):  # not every file system has modes
            draft.parent.chmod(0o700)


def files_in(folder: Path) -> list[str]:
    """Return the relative names of all files under `folder`, sorted."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def publish(draft: Path, folder: Path, outdated: Iterable[str]) -> None:
    """Move the draft's files into `folder` atomically. Of the files that it has, only the `outdated` are deleted."""
    _move_siblings(draft, folder.parent)
    for path in (*draft.rglob("*"), draft):
        _fsync(path)
    if not folder.exists():
        draft.rename(folder)
        _fsync(folder.parent)
        shutil.rmtree(draft.parent)
        return
    finish_publishing(folder)
    _require_movable(draft, folder)
    gone = sorted(set(outdated) - set(files_in(draft)))
    _keep_permissions(draft, folder, gone)
    listing = draft.parent / _OUTDATED
    listing.write_text(json.dumps(gone), "utf-8")
    _fsync(listing)
    draft.rename(draft.with_name(_NEW))
    _fsync(draft.parent)
    draft.parent.rename(folder / _INCOMING)
    _fsync(folder)
    finish_publishing(folder)


def _require_movable(draft: Path, folder: Path) -> None:
    require_no_links([draft, *draft.rglob("*")])
    require_no_links({folder / parent for name in files_in(draft) for parent in Path(name).parents[:-1]})


def _keep_permissions(draft: Path, folder: Path, gone: list[str]) -> None:
    """Give each file the permissions of the one that it replaces. A new one is no more open than the old ones."""
    names = files_in(draft)
    modes = [(folder / name).stat().st_mode for name in (*names, *gone) if (folder / name).is_file()]
    allowed = functools.reduce(operator.or_, modes, stat.S_IRWXU) if modes else -1
    for name in names:
        if (folder / name).is_file():
            inherit_permissions(draft / name, folder / name)
        else:
            _set_mode(draft / name, (draft / name).stat().st_mode & allowed)


def inherit_permissions(new: Path, old: Path) -> None:
    """Give `new` the group and mode of `old`."""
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


def _move_siblings(draft: Path, parent: Path) -> None:
    """Move into `parent` whatever a save hook has written beside the draft."""
    for path in [path for path in draft.parent.iterdir() if path != draft and not path.name.startswith(".")]:
        for name in files_in(path) if path.is_dir() else [""]:
            (parent / path.name / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path / name, parent / path.name / name)
        shutil.rmtree(path, ignore_errors=True)


def finish_publishing(folder: Path) -> None:
    """Move in the files of an update that has been declared complete, if there is one."""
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
        _fsync(parent)
    remove(incoming)


def is_publishing(folder: Path) -> bool:
    """Return whether a complete update is still to be moved into `folder`."""
    return (folder / _INCOMING).exists()


def remove(folder: Path) -> None:
    """Delete a folder, after hiding it so that a kill cannot leave half of it under its name."""
    hidden = folder.with_name(f".{folder.name}{_REMOVED}")
    shutil.rmtree(hidden, ignore_errors=True)
    shutil.rmtree(folder.rename(hidden), ignore_errors=True)


def remove_leftovers(parent: Path, pattern: str) -> None:
    """Delete the drafts and half-deleted folders that kills have left, for folder names that match `pattern`."""
    for suffix in (UNFINISHED, _REMOVED):
        for path in parent.glob(f".{pattern}{suffix}"):
            shutil.rmtree(path, ignore_errors=True)


def _fsync(path: Path) -> None:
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
