"""`kt_checkpoint.json`, which lists a checkpoint's files. docs/checkpoints.md describes the format."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accelerate_kt.checkpoints.atomic import is_publishing

NAME = "kt_checkpoint.json"
FORMAT_VERSION = 1
TRAINED_WEIGHTS = "trained_weights.safetensors"
_FIELDS = {"id": str, "ranks": int, "writer": int, "files": dict, "models": list}

Manifest = dict[str, Any]


def data_order(rank: int) -> str:
    return f"data_order_{rank}.bin"


def write(folder: Path, fields: Manifest) -> None:
    (folder / NAME).write_text(json.dumps({"format_version": FORMAT_VERSION} | fields, indent=1) + "\n", "utf-8")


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
    return manifest


def measure(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    return {name: {"bytes": (folder / name).stat().st_size, "sha256": _sha256(folder / name)} for name in names}


def accept_new_model(folder: Any) -> None:
    """After `Accelerator.save_model` has written the same weights over the checkpoint's own."""
    folder = Path(folder).expanduser()
    if manifest := read(folder):
        names = {"model.safetensors", "pytorch_model.bin"}.intersection(manifest["files"])
        write(folder, manifest | {"files": manifest["files"] | measure(folder, names)})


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
