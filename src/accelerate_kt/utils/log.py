"""Prints messages for the user."""

import logging
import os

_logger = logging.getLogger("accelerate_kt")


def announce(message: str) -> None:
    """Say something once for the whole job, at the lowest level that Python shows without any logging set-up."""
    if os.environ.get("RANK", "0") == "0":
        _logger.warning("accelerate-kt: %s", message)
