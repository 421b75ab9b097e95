"""All ranks write one checkpoint, or check one. Ranks on machines without a common disk each have a part of it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from accelerate_kt.checkpoints import atomic, folders, manifest
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.faults.passes import failing_in_sight
from accelerate_kt.fsdp2.arrival import require_all_ranks
from accelerate_kt.log import announce
from accelerate_kt.ranks import Ranks
from accelerate_kt.weight_files import TRAINED


def job_ranks() -> Ranks:
    """Over gloo, since NCCL gives up on a rank that takes long to read or write."""
    return host_ranks() if dist.is_initialized() else Ranks()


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
    ranks.share(None)  # from here on, no rank is still making the folder, or clearing up after a failure
    draft = Draft(atomic.draft_of(folder))
    try:
        neighbours = _start(draft.path, ranks)
        draft.is_writer = ranks.rank == neighbours[0]
        with failing_in_sight(ranks):
            yield draft
        _finish(draft, folder, ranks, neighbours)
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


def _finish(draft: Draft, folder: Path, ranks: Ranks, neighbours: list[int]) -> None:
    with ranks.failing_together():
        own = manifest.measure(draft.path, atomic.files_in(draft.path)[neighbours.index(ranks.rank) :: len(neighbours)])
    shares, identity = ranks.share(own), ranks.from_rank_0(uuid.uuid4().hex)
    files = dict(sorted(item for rank in neighbours for item in shares[rank].items()))
    fields = {"id": identity, "ranks": ranks.size, "writer": ranks.rank, "files": files, "models": draft.models}
    if len(neighbours) < ranks.size and any(name.endswith(".distcp") for name in files):
        announce(f"{folder} is not on a disk that all ranks see. To load it, copy the other machines' files into it.")
    outdated: list[str] = []
    with ranks.failing_together():
        if draft.is_writer:
            atomic.finish_publishing(folder)
            earlier = manifest.earlier_in(folder)
            outdated = list(earlier.get("files", ()))
            if folders.TRAINER_STATE in outdated and folders.TRAINER_STATE not in files:  # a callback adds to it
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
            found = folders.latest(parent, separator)
    found = ranks.from_rank_0(found)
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
    parts = ranks.share(own and (own["id"], own["writer"]))
    if strangers := [rank for rank, part in enumerate(parts) if (part and part[0]) != (parts[0] and parts[0][0])]:
        raise ValueError(
            f"Rank {strangers[0]} finds another checkpoint in {folder} than rank 0. Give all ranks the same one."
        )
    if own is None:
        announce(f"{folder} has no {manifest.NAME}, so its files and its base model are not checked.")
    neighbours = [rank for rank, part in enumerate(parts) if part == parts[ranks.rank]]
    with ranks.failing_together():
        if own is not None:
            manifest.check_files(folder, own, slice(neighbours.index(ranks.rank), None, len(neighbours)))
    return ranks.from_rank_0(own)


def _require_finished(folder: Path, own: manifest.Manifest | None) -> None:
    if not folder.is_dir():
        raise ValueError(f"There is no checkpoint at {folder}: the folder does not exist.")
    is_draft = any(part.name.endswith(atomic.UNFINISHED) for part in (folder, folder.parent))
    if is_draft or (own is None and atomic.draft_of(folder).exists() and not folders.is_finished(folder)):
        raise ValueError(f"The checkpoint in {folder} was never finished. Load an earlier one.")
    ours = [*(files.single for files in TRAINED.values()), manifest.data_order(0)]
    if own is None and any((folder / name).exists() for name in ours):
        raise FileNotFoundError(f"{folder / manifest.NAME} is missing. Restore it, or load another checkpoint.")
