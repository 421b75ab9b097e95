"""Which upstream releases we patch, and what happens on the others."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import accelerate
from packaging.version import Version

from accelerate_kt.config.keys import ENABLED
from accelerate_kt.patching.patch import around

SUPPORTED = ((1, 14), (1, 15), (1, 16))


def release() -> tuple[int, int]:
    version = Version(accelerate.__version__)
    return version.major, version.minor


def _unsupported() -> str:
    (major, oldest), (_, newest) = SUPPORTED[0], SUPPORTED[-1]
    return (
        f"accelerate-kt does not support Accelerate {accelerate.__version__}, so none of its features are on. "
        f"Run `pip install 'accelerate>={major}.{oldest},<{major}.{newest + 1}'`."
    )


@functools.cache
def _warn_once() -> None:
    warnings.warn(_unsupported(), stacklevel=4)


@around(
    accelerate.Accelerator,
    "__init__",
    why="On a release that we do not patch, a request for host experts must not pass unnoticed.",
    until="Never.",
)
def unsupported_notice(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if kwargs.pop("kt_config", None) is not None or ENABLED.from_environment():
        raise RuntimeError(_unsupported())
    _warn_once()
    original(*args, **kwargs)
