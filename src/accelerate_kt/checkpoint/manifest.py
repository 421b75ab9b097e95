"""The manifest, `kt_checkpoint.json`, which lists a checkpoint's files. docs/checkpoints.md describes the format."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from accelerate_kt.checkpoint.atomic import UNFINISHED, inherit_permissions, is_publishing
from accelerate_kt.utils.paths import StrPath, require_inside
from accelerate_kt.utils.weight_files import TRAINED

NAME = "kt_checkpoint.json"
FORMAT_VERSION = 1
_FIELD_TYPES = {"id": str, "ranks": int, "writer": int, "files": dict, "models": list}


class FileEntry(TypedDict):
    """A file's size and hash, as stored."""

    bytes: int
    sha256: str


class SplitEntry(TypedDict):
    """What a stored tensor is that holds only the chosen experts of a stack."""

    experts: list[int]
    num_experts: int
    in_columns: bool
    frozen: str  # the name of the whole stack, which has the other experts' values


class ModelEntry(TypedDict, total=False):
    """A model's `CheckpointPlan`, as stored. The last six keys are optional."""

    base: str | None
    adapters: dict[str, dict[str, Any]]  # PEFT's configurations
    left_out: dict[str, int]  # each weight's digest
    left_out_checksum: str
    expert_format: str | None
    stream_threshold: int | None
    trainable_experts: list[list[int] | None]  # of each expert layer
    chosen_experts: dict[str, SplitEntry]  # by the tensor's name
    gpu_experts: list[list[int]]  # of each expert layer, over all ranks


class Manifest(TypedDict):
    """The contents of `kt_checkpoint.json`, without its format version."""

    id: str  # random, and the same on every machine
    ranks: int
    writer: int  # the first rank that sees this folder
    files: dict[str, FileEntry]
    models: list[ModelEntry]


def write(folder: Path, manifest: Manifest) -> None:
    """Write the folder's manifest atomically, since it may replace that of a whole checkpoint."""
    unfinished = folder / f".{NAME}{UNFINISHED}"
    unfinished.unlink(missing_ok=True)  # a link would be written through
    unfinished.write_text(json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=1) + "\n", "utf-8")
    if (folder / NAME).exists():
        inherit_permissions(unfinished, folder / NAME)
    unfinished.replace(folder / NAME)


def is_in(folder: StrPath | None) -> bool:
    """Return whether the folder has a manifest."""
    return folder is not None and Path(folder, NAME).expanduser().exists()


def read(folder: Path) -> Manifest | None:
    """Read and validate the folder's manifest. Returns None if there is none, as in upstream's checkpoints."""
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
        if wrong := [name for name, kind in _FIELD_TYPES.items() if not isinstance(manifest[name], kind)]:
            raise TypeError(wrong[0])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Restore it, or load another checkpoint.") from error
    require_inside(manifest["files"], path)
    return manifest


def read_if_valid(folder: Path) -> Manifest | None:
    """Like `read`, but return None for a manifest that cannot be read, whose checkpoint can still be saved over."""
    with suppress(ValueError, NotImplementedError):
        return read(folder)
    return None


def measure(folder: Path, names: Iterable[str]) -> dict[str, FileEntry]:
    """Return the size and hash of each named file."""
    return {name: {"bytes": (folder / name).stat().st_size, "sha256": _sha256(folder / name)} for name in names}


def check_files(folder: Path, manifest: Manifest, share: slice) -> None:
    """Check every file's size, and the hashes of a `share` of the files, so that ranks can divide that work."""
    files = manifest["files"]
    for name, expected in files.items():
        if not (folder / name).is_file():
            raise FileNotFoundError(_bad_file(folder, name, "is missing"))
        if (size := (folder / name).stat().st_size) != expected["bytes"]:
            raise ValueError(_bad_file(folder, name, f"has {size:,} bytes, but was saved with {expected['bytes']:,}"))
    for name in sorted(files, key=lambda name: -files[name]["bytes"])[share]:
        if _sha256(folder / name) != files[name]["sha256"]:
            raise ValueError(_bad_file(folder, name, "is damaged, or belongs to another checkpoint"))


def verify(folder: Path) -> Manifest | None:
    """Read the manifest and check all its files, in one process and without changing the folder."""
    if is_publishing(folder):
        raise ValueError(f"{folder} is being saved over. Wait, or if that job was killed, resume it first.")
    if manifest := read(folder):
        check_files(folder, manifest, slice(None))
    return manifest


@contextmanager
def amending(folder: StrPath, whole_model: bool = False) -> Iterator[None]:
    """Keep a checkpoint in `folder` loadable while the block saves a model or an adapter there. For one rank only.

    The files that the block replaces, such as `config.json`, get new entries. A `whole_model` may take the name of
    the checkpoint's weights, so those are renamed first.
    """
    folder = Path(folder).expanduser()
    if whole_model:
        _set_weights_aside(folder)
    manifest = read_if_valid(folder)
    before = _stamps(folder, manifest["files"] if manifest else ())
    yield
    if manifest and (after := _stamps(folder, before)) != before:
        for name in before.keys() - after.keys():
            del manifest["files"][name]
        manifest["files"] |= measure(folder, [name for name in after if after[name] != before[name]])
        write(folder, manifest)


def _set_weights_aside(folder: StrPath) -> None:
    """Rename the weights of a one-process checkpoint from `model.safetensors` to `trained_weights.safetensors`."""
    folder = Path(folder).expanduser()
    manifest = read_if_valid(folder)
    if manifest is None or manifest["ranks"] > 1:
        return
    for whole, trained in TRAINED.items():
        if whole.single in manifest["files"] and (folder / whole.single).is_file():
            (folder / whole.single).replace(folder / trained.single)
            manifest["files"][trained.single] = manifest["files"].pop(whole.single)
            write(folder, manifest)


def _stamps(folder: Path, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
    stats = {name: (folder / name).stat() for name in names if (folder / name).is_file()}
    return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _bad_file(folder: Path, name: str, fault: str) -> str:
    return (
        f"{folder / name} {fault}, so nothing was loaded. Restore it, or load another checkpoint. If you changed it "
        f"on purpose, take its entry out of {NAME}."
    )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
