"""Prints messages for the user."""

import logging
import os

from tqdm.auto import tqdm

_logger = logging.getLogger("accelerate_kt")


def announce(message: str) -> None:
    """Say something once for the whole job, at the lowest level that Python shows without any logging set-up."""
    if os.environ.get("RANK", "0") == "0":
        _logger.warning("accelerate-kt: %s", message)


def progress_bar(label: str, total: int, unit: str) -> tqdm:
    """Return a bar that one rank of each machine shows, for work that takes more than a second."""
    is_quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    return tqdm(total=total, desc=label, unit=unit, delay=1, mininterval=1, disable=is_quiet)
