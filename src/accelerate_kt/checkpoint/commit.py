"""The numbered checkpoints in a run's folder: Accelerate's `checkpoint_3`, and Trainer's `checkpoint-500`.

All ranks write one checkpoint, or check one. Ranks on machines without a common disk each have a part of it.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from accelerate_kt.checkpoint import atomic, manifest
from accelerate_kt.distributed.groups import Ranks, expert_parallel_group
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.weight_files import TRAINED
from accelerate_kt.watchdog.rank import reporting_failures
from accelerate_kt.watchdog.store_barrier import require_all_ranks

TRAINER_STATE = "trainer_state.json"
_PATTERN = "checkpoint[-_]*"
# Without a manifest, the file that Accelerate or Trainer writes last stands for it.
_LAST_FILES = (manifest.NAME, "random_states_0.pkl", TRAINER_STATE)


def number_of(folder: Path) -> int | None:
    found = re.fullmatch(r"checkpoint[-_](\d+)", folder.name)
    return int(found[1]) if found else None


def numbered(parent: Path) -> list[Path]:
    """Lowest number first."""
    numbers = {folder: number_of(folder) for folder in parent.glob(_PATTERN) if folder.is_dir()}
    return sorted((folder for folder in numbers if numbers[folder] is not None), key=lambda f: numbers[f] or 0)


def is_finished(folder: Path) -> bool:
    return atomic.is_publishing(folder) or any((folder / name).exists() for name in _LAST_FILES)


def latest_in(parent: Path, separators: str = "-_") -> Path | None:
    """Says which unfinished ones it passes over."""
    folders = [folder for folder in numbered(parent) if folder.match(f"checkpoint[{separators}]*")]
    passed = sorted(parent.glob(f".{_PATTERN}{atomic.UNFINISHED}"))
    while folders and not is_finished(folders[-1]):
        passed.append(folders.pop())
    for folder in passed:
        instead = f" {folders[-1].name} is the latest whole one." if folders else ""
        announce(f"Passing over {folder}: that checkpoint was never finished.{instead}")
    return folders[-1] if folders else None


def clear_out(parent: Path, old: Iterable[Path]) -> None:
    """Call it only once a newer checkpoint is whole."""
    for folder in old:
        atomic.remove(folder)
    atomic.remove_leftovers(parent, _PATTERN)


def job_ranks() -> Ranks:
    """Over gloo, since NCCL gives up on a rank that takes long to read or write."""
    return expert_parallel_group() if dist.is_initialized() else Ranks()


@dataclass
class Draft:
    path: Path
    is_writer: bool = False  # the first of the ranks that see this folder
    models: list[dict[str, Any]] = field(default_factory=list)


@contextmanager
def saving(folder: Path) -> Iterator[Draft]:
    """What the ranks write into the draft becomes `folder`, once all have succeeded.

    Each collective inside the block must fail on all ranks or on none.
    """
    if dist.is_initialized():
        require_all_ranks("save a checkpoint")
    ranks, folder = job_ranks(), Path(os.path.abspath(folder))
    ranks.all_gather(None)  # from here on, no rank is still making the folder, or clearing up after a failure
    draft = Draft(atomic.draft_of(folder))
    try:
        neighbors = _start(draft.path, ranks)
        draft.is_writer = ranks.rank == neighbors[0]
        with reporting_failures(ranks):
            yield draft
        _finish(draft, folder, ranks, neighbors)
    except Exception as error:
        if atomic.is_publishing(folder):  # the next load finishes it
            raise
        free = shutil.disk_usage(next(filter(os.path.exists, draft.path.parents))).free
        error.add_note(
            f"{folder} was not saved, and earlier checkpoints are whole. Its disk had {free / 1e9:,.1f} GB left. A "
            "new checkpoint needs room beside the one that it replaces."
        )
        if draft.is_writer:  # another rank could take files away while this one publishes them
            shutil.rmtree(draft.path.parent, ignore_errors=True)
        raise


def _start(path: Path, ranks: Ranks) -> list[int]:
    """Make an empty draft, and return the ranks that see it."""
    with ranks.failing_together():
        shutil.rmtree(path.parent, ignore_errors=True)
    with ranks.failing_together():
        atomic.make_draft(path)
        (path.parent / f".rank-{ranks.rank}").touch()
    return [rank for rank in range(ranks.size) if (path.parent / f".rank-{rank}").exists()]


def _finish(draft: Draft, folder: Path, ranks: Ranks, neighbors: list[int]) -> None:
    with ranks.failing_together():
        own = manifest.measure(draft.path, atomic.files_in(draft.path)[neighbors.index(ranks.rank) :: len(neighbors)])
    shares, identity = ranks.all_gather(own), ranks.broadcast(uuid.uuid4().hex)
    files = dict(sorted(item for rank in neighbors for item in shares[rank].items()))
    fields = {"id": identity, "ranks": ranks.size, "writer": ranks.rank, "files": files, "models": draft.models}
    if len(neighbors) < ranks.size and any(name.endswith(".distcp") for name in files):
        announce(f"{folder} is not on a disk that all ranks see. To load it, copy the other machines' files into it.")
    outdated: list[str] = []
    with ranks.failing_together():
        if draft.is_writer:
            atomic.finish_publishing(folder)
            earlier = manifest.earlier_in(folder)
            outdated = list(earlier.get("files", ()))
            if TRAINER_STATE in outdated and TRAINER_STATE not in files:  # a callback adds to it
                fields, outdated = manifest.amended(earlier, fields), []
            manifest.write(draft.path, fields)
    for is_turn in (ranks.rank > 0, ranks.rank == 0):  # rank 0 last, since its disk decides what is the latest
        with ranks.failing_together():
            if is_turn and draft.is_writer:
                atomic.publish(draft.path, folder, outdated)


def latest(parent: Path, separator: str) -> Path | None:
    ranks, found = job_ranks(), None
    with ranks.failing_together():
        if ranks.rank == 0:
            found = latest_in(parent, separator)
    found = ranks.broadcast(found)
    return found and parent / found.name


def verified(folder: Path) -> manifest.Manifest | None:
    """Rank 0's manifest, once every file is known to be as it was saved."""
    ranks = job_ranks()
    for is_turn in (ranks.rank == 0, os.environ.get("LOCAL_RANK") == "0"):
        with ranks.failing_together():
            if is_turn:
                atomic.finish_publishing(folder)
    with ranks.failing_together():
        own = manifest.read(folder)
        _require_finished(folder, own)
    parts = ranks.all_gather(own and (own["id"], own["writer"]))
    if strangers := [rank for rank, part in enumerate(parts) if (part and part[0]) != (parts[0] and parts[0][0])]:
        raise ValueError(
            f"Rank {strangers[0]} finds another checkpoint in {folder} than rank 0. Give all ranks the same one."
        )
    if own is None:
        announce(f"{folder} has no {manifest.NAME}, so its files and its base model are not checked.")
    neighbors = [rank for rank, part in enumerate(parts) if part == parts[ranks.rank]]
    with ranks.failing_together():
        if own is not None:
            manifest.check_files(folder, own, slice(neighbors.index(ranks.rank), None, len(neighbors)))
    return ranks.broadcast(own)


def _require_finished(folder: Path, own: manifest.Manifest | None) -> None:
    if not folder.is_dir():
        raise ValueError(f"There is no checkpoint at {folder}: the folder does not exist.")
    is_draft = any(part.name.endswith(atomic.UNFINISHED) for part in (folder, folder.parent))
    if is_draft or (own is None and atomic.draft_of(folder).exists() and not is_finished(folder)):
        raise ValueError(f"The checkpoint in {folder} was never finished. Load an earlier one.")
    ours = [*(files.single for files in TRAINED.values()), manifest.data_order(0)]
    if own is None and any((folder / name).exists() for name in ours):
        raise FileNotFoundError(f"{folder / manifest.NAME} is missing. Restore it, or load another checkpoint.")
