"""The method that the watchdog replaces on single models."""

from accelerate_kt.patching.patch import InstancePatch

WATCHED_GENERATE = InstancePatch(
    "A sharded model with experts",
    "generate",
    why="It runs collectives before its first forward pass, so the ranks must meet, and the watchdog count, before it.",
)
