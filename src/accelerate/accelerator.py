from collections.abc import Callable
from typing import Any

from accelerate import Accelerator, utils
from torch import nn

from accelerate_kt.patching.patch import around


@around(
    Accelerator,
    "unwrap_model",
    why="`extract_model_from_parallel` can unwrap at every depth, but the method cannot ask it to.",
    until="Upstream's method takes `recursive`.",
)
def unwrap_model(
    original: Callable[..., nn.Module], self: Accelerator, *args: Any, recursive: bool = False, **kwargs: Any
) -> nn.Module:
    if recursive:
        return utils.extract_model_from_parallel(*args, recursive=True, **kwargs)
    return original(self, *args, **kwargs)
