"""A patch for Transformers' models, applied once one process has saved or loaded a checkpoint."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from accelerate_kt.checkpoints import manifest
from accelerate_kt.patching.patch import apply, around

_MODULE = "transformers.modeling_utils"


def protect_checkpoints() -> None:
    if _MODULE in sys.modules:
        _patch()


@functools.cache
def _patch() -> None:
    apply([save_pretrained], aliases_in=_MODULE)


@around(
    f"{_MODULE}:PreTrainedModel",
    "save_pretrained",
    why="In one process it replaces a checkpoint's weights, with experts under other names.",
    until="Never.",
)
def save_pretrained(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(self, *args, **kwargs).arguments
    if dist.is_initialized() and dist.get_rank():
        return original(self, *args, **kwargs)
    if given.get("variant") is None and not getattr(self, "_hf_peft_config_loaded", False):
        manifest.set_weights_aside(given["save_directory"])
    with manifest.amending(given["save_directory"]):
        return original(self, *args, **kwargs)
