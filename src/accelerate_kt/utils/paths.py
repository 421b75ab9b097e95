"""Checks that keep stored file names and symbolic links from leading out of a folder."""

import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

StrPath = str | os.PathLike[str]


def require_inside(names: Iterable[object], listed_in: object) -> None:
    """Refuse a file name, from an index or a manifest, that is absolute or goes up."""
    for name in names:
        path = PureWindowsPath(name) if isinstance(name, str) else None  # which knows both kinds of slash
        if path is None or path.anchor or ".." in path.parts:
            raise ValueError(
                f"{listed_in} names the file {name!r}, which is outside its folder. Put the file beside it and correct "
                "the name, or restore it from a good copy."
            )


def require_no_links(paths: Iterable[Path]) -> None:
    """Refuse to write, move or delete through a symbolic link."""
    for path in paths:
        if path.is_symlink():
            raise ValueError(
                f"{path} is a symbolic link, through which files outside the folder could be read or changed. Remove "
                "it, or put what it points to in its place."
            )
