"""Committing a checkpoint on all ranks together, and finding and deleting the numbered checkpoints of a run.

Ranks on machines without a common disk each commit their own part, under one id.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist

from accelerate_kt.checkpoint import atomic, manifest
from accelerate_kt.checkpoint.manifest import Manifest, ModelEntry
from accelerate_kt.distributed.groups import Ranks, expert_parallel_group
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.weight_files import RANDOM_STATE, TRAINER_STATE
from accelerate_kt.watchdog.rank import reporting_failures
from accelerate_kt.watchdog.store_barrier import require_all_ranks

_PATTERN = "checkpoint[-_]*"  # Trainer's `checkpoint-500`, and Accelerate's `checkpoint_3`


def job_ranks() -> Ranks:
    """Return all ranks of the job, over gloo, since NCCL times out on a rank that takes long to read or write."""
    return expert_parallel_group() if dist.is_initialized() else Ranks()


@dataclass
class Draft:
    """A checkpoint that is being written."""

    path: Path
    is_writer: bool = False  # this is the first of the ranks that see the folder
    models: list[ModelEntry] = field(default_factory=list)  # for the manifest


@contextmanager
def saving(folder: Path) -> Iterator[Draft]:
    """Yield a draft for the ranks to write into, and commit it as `folder` once all have succeeded. Collective.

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
        _commit(draft, folder, ranks, neighbors)
    except Exception as error:
        if atomic.is_publishing(folder):  # the next load finishes it
            raise
        free = shutil.disk_usage(next(filter(os.path.exists, draft.path.parents))).free
        error.add_note(
            f"{folder} was not saved, and earlier checkpoints are whole. Its disk had {free / 1e9:,.1f} GB left. A "
            "new checkpoint needs space beside the one that it replaces."
        )
        if draft.is_writer:  # another rank could take files away while this one publishes them
            shutil.rmtree(draft.path.parent, ignore_errors=True)
        raise


def _start(path: Path, ranks: Ranks) -> list[int]:
    """Make an empty draft, and return the ranks that share its disk."""
    with ranks.failing_together():
        shutil.rmtree(path.parent, ignore_errors=True)
    with ranks.failing_together():
        atomic.make_draft(path)
        (path.parent / f".rank-{ranks.rank}").touch()
    return [rank for rank in range(ranks.size) if (path.parent / f".rank-{rank}").exists()]


def _commit(draft: Draft, folder: Path, ranks: Ranks, neighbors: list[int]) -> None:
    """Hash the draft's files, add the manifest, and publish the draft in place of any checkpoint in `folder`."""
    with ranks.failing_together():
        own = manifest.measure(draft.path, atomic.files_in(draft.path)[neighbors.index(ranks.rank) :: len(neighbors)])
    shares, identity = ranks.all_gather(own), ranks.broadcast(uuid.uuid4().hex)
    files = {name: entry for rank in neighbors for name, entry in shares[rank].items()}
    files = {name: files[name] for name in sorted(files)}
    new = Manifest(id=identity, ranks=ranks.size, writer=ranks.rank, files=files, models=draft.models)
    if len(neighbors) < ranks.size and any(name.endswith(".distcp") for name in files):
        announce(f"{folder} is not on a disk that all ranks see. To load it, copy the other machines' files into it.")
    outdated: list[str] = []
    with ranks.failing_together():
        if draft.is_writer:
            atomic.finish_publishing(folder)
            earlier = manifest.read_if_valid(folder)
            if earlier and TRAINER_STATE in earlier["files"] and TRAINER_STATE not in files:
                _include(earlier, new)  # a callback's `save_state` adds to Trainer's checkpoint
            elif earlier:
                outdated = list(earlier["files"])
            manifest.write(draft.path, new)
    for is_turn in (ranks.rank > 0, ranks.rank == 0):  # rank 0 last, since its disk decides what is the latest
        with ranks.failing_together():
            if is_turn and draft.is_writer:
                atomic.publish(draft.path, folder, outdated)


def _include(earlier: Manifest, new: Manifest) -> None:
    new["files"] = earlier["files"] | new["files"]
    for old_model, new_model in zip(earlier["models"], new["models"], strict=False):
        new_model["left_out"] = old_model["left_out"] | new_model["left_out"]


def number_of(folder: Path) -> int | None:
    """Return the number in a checkpoint folder's name, or None for any other name."""
    found = re.fullmatch(r"checkpoint[-_](\d+)", folder.name)
    return int(found[1]) if found else None


def numbered(parent: Path) -> list[Path]:
    """Return the numbered checkpoints in `parent`, lowest first."""
    numbers = {folder: number_of(folder) for folder in parent.glob(_PATTERN) if folder.is_dir()}
    return sorted((folder for folder in numbers if numbers[folder] is not None), key=lambda f: numbers[f] or 0)


def is_finished(folder: Path) -> bool:
    """Return whether a checkpoint was saved to the end. Without a manifest, the file that is written last tells."""
    last_files = (manifest.NAME, RANDOM_STATE, TRAINER_STATE)
    return atomic.is_publishing(folder) or any((folder / name).exists() for name in last_files)


def latest_in(parent: Path, separators: str = "-_") -> Path | None:
    """Return the finished checkpoint with the highest number, and announce the unfinished ones that it skips."""
    folders = [folder for folder in numbered(parent) if folder.match(f"checkpoint[{separators}]*")]
    skipped = sorted(parent.glob(f".{_PATTERN}{atomic.UNFINISHED}"))
    while folders and not is_finished(folders[-1]):
        skipped.append(folders.pop())
    for folder in skipped:
        instead = f" {folders[-1].name} is the latest whole one." if folders else ""
        announce(f"Passing over {folder}: that checkpoint was never finished.{instead}")
    return folders[-1] if folders else None


def latest_on_rank_0(parent: Path, separator: str) -> Path | None:
    """Return, on every rank, the checkpoint that is the latest on rank 0's disk. Collective."""
    ranks, found = job_ranks(), None
    with ranks.failing_together():
        if ranks.rank == 0:
            found = latest_in(parent, separator)
    found = ranks.broadcast(found)
    return found and parent / found.name


def remove_old(parent: Path, old: Iterable[Path]) -> None:
    """Delete the `old` checkpoints, and what kills have left in `parent`. Call it only after a newer commit."""
    for folder in old:
        atomic.remove(folder)
    atomic.remove_leftovers(parent, _PATTERN)
