"""`kt_checkpoint.json`, which lists a checkpoint's files. docs/checkpoints.md describes the format."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate_kt.checkpoint.atomic import UNFINISHED, inherit_permissions, is_publishing
from accelerate_kt.utils.paths import require_inside
from accelerate_kt.utils.weight_files import TRAINED

NAME = "kt_checkpoint.json"
FORMAT_VERSION = 1
_FIELDS = {"id": str, "ranks": int, "writer": int, "files": dict, "models": list}

Manifest = dict[str, Any]


def data_order(rank: int) -> str:
    return f"data_order_{rank}.bin"


def write(folder: Path, fields: Manifest) -> None:
    unfinished = folder / f".{NAME}{UNFINISHED}"  # it may replace a whole checkpoint's
    unfinished.unlink(missing_ok=True)  # a link would be written through
    unfinished.write_text(json.dumps({"format_version": FORMAT_VERSION} | fields, indent=1) + "\n", "utf-8")
    if (folder / NAME).exists():
        inherit_permissions(unfinished, folder / NAME)
    unfinished.replace(folder / NAME)


def is_in(folder: Any) -> bool:
    return folder is not None and Path(folder, NAME).expanduser().exists()


def read(folder: Path) -> Manifest | None:
    """None for a checkpoint without one, such as upstream writes."""
    path = folder / NAME
    if not path.exists():
        return None
    try:
        manifest = json.loads(path.read_text("utf-8-sig"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise NotImplementedError(
                f"{path} has format version {manifest['format_version']}, and this accelerate-kt reads up to "
                f"{FORMAT_VERSION}. Install a newer one."
            )
        if wrong := [name for name, kind in _FIELDS.items() if not isinstance(manifest[name], kind)]:
            raise TypeError(wrong[0])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Restore it, or load another checkpoint.") from error
    require_inside(manifest["files"], path)
    return manifest


def measure(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    return {name: {"bytes": (folder / name).stat().st_size, "sha256": _sha256(folder / name)} for name in names}


def earlier_in(folder: Path) -> Manifest:
    """Empty if there is none. A checkpoint that cannot be read can still be written over."""
    with suppress(ValueError, NotImplementedError):
        return read(folder) or {}
    return {}


def amended(earlier: Manifest, later: Manifest, removed: Iterable[str] = ()) -> Manifest:
    """For a checkpoint that something else has written into."""
    files = {name: earlier["files"][name] for name in sorted(earlier["files"].keys() - set(removed))} | later["files"]
    for old, new in zip(earlier["models"], later.get("models", ()), strict=False):
        new["left_out"] = old["left_out"] | new["left_out"]
    return earlier | later | {"files": files}


@contextmanager
def amending(folder: Any) -> Iterator[None]:
    """A checkpoint in `folder` stays loadable when the block replaces its files. For one rank alone."""
    folder = Path(folder).expanduser()
    earlier = earlier_in(folder)
    before = _stamps(folder, earlier.get("files", ()))
    yield
    after = _stamps(folder, before)
    if after != before:
        replaced = measure(folder, [name for name in after if after[name] != before[name]])
        write(folder, amended(earlier, {"files": replaced}, removed=before.keys() - after.keys()))


def set_weights_aside(folder: Any) -> None:
    """Rename the weights of one process's checkpoint, if they have the name of a model that is about to be saved."""
    folder = Path(folder).expanduser()
    for files, aside in TRAINED.items():
        earlier = earlier_in(folder)
        if earlier and earlier["ranks"] == 1 and files.single in earlier["files"] and (folder / files.single).is_file():
            (folder / files.single).replace(folder / aside.single)
            moved = {"files": {aside.single: earlier["files"][files.single]}}
            write(folder, amended(earlier, moved, removed=[files.single]))


def _stamps(folder: Path, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
    stats = {name: (folder / name).stat() for name in names if (folder / name).is_file()}
    return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def check_files(folder: Path, manifest: Manifest, share: slice) -> None:
    """Every file's size, and the content of a share of them."""
    files = manifest["files"]
    for name, expected in files.items():
        if not (folder / name).is_file():
            raise FileNotFoundError(_complaint(folder, name, "is missing"))
        if (size := (folder / name).stat().st_size) != expected["bytes"]:
            raise ValueError(_complaint(folder, name, f"has {size:,} bytes, but was saved with {expected['bytes']:,}"))
    for name in sorted(files, key=lambda name: -files[name]["bytes"])[share]:
        if _sha256(folder / name) != files[name]["sha256"]:
            raise ValueError(_complaint(folder, name, "is damaged, or belongs to another checkpoint"))


def verify(folder: Path) -> Manifest | None:
    """For a process that is alone, and that must not change the folder."""
    if is_publishing(folder):
        raise ValueError(f"{folder} is being saved over. Wait, or if that job was killed, resume it first.")
    if manifest := read(folder):
        check_files(folder, manifest, slice(None))
    return manifest


def _complaint(folder: Path, name: str, fault: str) -> str:
    return (
        f"{folder / name} {fault}, so nothing was loaded. Restore it, or load another checkpoint. If you changed it "
        f"on purpose, take its entry out of {NAME}."
    )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
