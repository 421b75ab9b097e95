"""accelerate-kt: Hugging Face Accelerate with routed experts kept in host memory.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

# First, so that the patches never meet one of our modules half built.
import accelerate  # noqa: F401

from accelerate_kt.chunked_loss import chunk_loss
from accelerate_kt.config.plugin import KTransformersPlugin
from accelerate_kt.loading.from_pretrained import from_pretrained
from accelerate_kt.moe.stats import Stats, stats
from accelerate_kt.moe.summary import ExpertSummary, describe
from accelerate_kt.patching.series import install

if TYPE_CHECKING:
    from accelerate_kt.moe.trainable import busiest_experts

__all__ = [
    "ExpertSummary",
    "KTransformersPlugin",
    "Stats",
    "busiest_experts",
    "chunk_loss",
    "describe",
    "from_pretrained",
    "install",
    "stats",
]


def __getattr__(name: str) -> object:
    """Import the engine only once it is needed, since that takes a second."""
    if name == "busiest_experts":
        return getattr(importlib.import_module("accelerate_kt.moe.trainable"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
