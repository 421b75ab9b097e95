"""The numbered checkpoints in a run's folder: Accelerate's `checkpoint_3`, and Trainer's `checkpoint-500`."""

import re
from collections.abc import Iterable
from pathlib import Path

from accelerate_kt.checkpoints import atomic, manifest
from accelerate_kt.log import announce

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


def latest(parent: Path, separators: str = "-_") -> Path | None:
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
