"""Tells the watchdog when a rank ends through `os._exit`, which skips the exit handlers."""

import functools
import os

from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.watchdog.rank import current_watchdog


@functools.cache
def apply_patches() -> None:
    """Patch `os._exit`, once the watchdog starts."""
    apply_module(__name__, aliases_in="os", feature=Feature.WATCHDOG)


@around(os, "_exit", why="`multiprocessing` ends a rank with it, which would look like a SIGKILL.", until="Never.")
def exit_at_once(original: Original, status: int) -> None:
    if watchdog := current_watchdog():
        watchdog.report_exit(f"exited with status {status}." if status else "")
    original(status)
