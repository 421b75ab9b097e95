"""Consolidating a model that was saved in parts into one set of files, without loading its weights."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate_kt.checkpoint.storage import map_torch_file, outline_of, streaming_save
from accelerate_kt.utils.weight_files import SAFE, ModelFiles

_METADATA = "__metadata__"
_COPY_BUFFER_BYTES = 2**24


def consolidate(folders: list[Path], files: ModelFiles, shard_bytes: int) -> None:
    """Move the weights of all folders into the first, and merge neighboring files up to `shard_bytes`."""
    groups: list[list[Path]] = []
    filled = 0
    for file in [file for folder in folders for file in files.found_in(folder)]:
        if not groups or filled + file.stat().st_size > shard_bytes:
            groups.append([])
            filled = 0
        groups[-1].append(file)
        filled += file.stat().st_size
    names = [files.shard(n, len(groups)) for n in range(1, len(groups) + 1)] if len(groups) > 1 else [files.single]
    # Elsewhere at first, since a file that is yet to be read may have one of these names.
    staging = folders[0].parent / ".merged"
    staging.mkdir()
    weight_map: dict[str, str] = {}
    for name, group in zip(names, groups, strict=True):
        weight_map |= {key: name for file in group for key in _keys(file)}
        _merge(group, staging / name)
    size = sum((staging / name).rename(folders[0] / name).stat().st_size for name in names)
    (folders[0] / files.index_file).unlink(missing_ok=True)
    if len(groups) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folders[0] / files.index_file).write_text(json.dumps(index, indent=2) + "\n", "utf-8")
    for folder in (*folders[1:], staging):
        shutil.rmtree(folder)


def _keys(file: Path) -> list[str]:
    return [key for key in (_header(file)[0] if file.suffix == SAFE.suffix else _map_trusted(file)) if key != _METADATA]


def _merge(group: list[Path], path: Path) -> None:
    if len(group) == 1:
        group[0].rename(path)
        return
    (_merge_safetensors if path.suffix == SAFE.suffix else _merge_pickled)(group, path)
    for file in group:
        file.unlink()


def _merge_pickled(group: list[Path], path: Path) -> None:
    def values() -> Iterator[tuple[tuple[str], object]]:
        for file in group:
            yield from (((key,), value) for key, value in _map_trusted(file).items())

    outline = {key: value for file in group for key, value in outline_of(_map_trusted(file)).items()}
    streaming_save(path, outline, values())


def _map_trusted(file: Path) -> dict[str, Any]:
    """Map a file that this process has just written, in which a module's extra state may be any object."""
    return map_torch_file(file, weights_only=False)


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """Return a safetensors file's header, and the offset at which its data starts."""
    with file.open("rb") as stream:
        return json.loads(stream.read(int.from_bytes(stream.read(8), "little"))), stream.tell()


def _merge_safetensors(group: list[Path], path: Path) -> None:
    header: dict[str, Any] = {}
    pieces = []
    for file in group:
        entries, start = _header(file)
        header.setdefault(_METADATA, {}).update(entries.pop(_METADATA, {}))
        for key, entry in entries.items():
            begin, end = entry["data_offsets"]
            header[key] = entry
            pieces.append((key, file, start + begin, end - begin))
    # The format allows no gaps, so the largest item sizes go first to keep every tensor aligned.
    pieces.sort(key=lambda piece: -piece[3] // max(math.prod(header[piece[0]]["shape"]), 1))
    offset = 0
    for key, _, _, size in pieces:
        header[key]["data_offsets"] = [offset, offset + size]
        offset += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as target:
        target.write(len(text).to_bytes(8, "little") + text)
        for _, file, position, size in pieces:
            with file.open("rb") as source:
                source.seek(position)
                for done in range(0, size, _COPY_BUFFER_BYTES):
                    target.write(source.read(min(_COPY_BUFFER_BYTES, size - done)))
