"""Compiling the kernel for this CPU, once for each user, with the machine's own compiler."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from accelerate_kt.utils.log import announce

_SOURCES = Path(__file__).with_name("csrc")
_DIGEST_BYTES = hashlib.sha256().digest_size
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# It links to the OpenMP library that torch has loaded, so the two share their threads.
_OPTIONS = ["-O2", "-std=c++17", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp", "-fPIC", "-shared"]


# These use torch's private queries, since `torch.cpu.get_capabilities` is newer than the oldest supported torch.
@functools.cache
def has_bf16() -> bool:
    """Whether the kernel can compute in bf16 on this CPU."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


@functools.cache
def has_amx() -> bool:
    """Whether the kernel can use AMX. This also asks Linux for it, as a process must before it does."""
    return has_bf16() and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


@functools.cache
def library() -> ctypes.CDLL | None:
    """Load the kernel, building it if need be. Return None where it cannot be built: torch then does its work."""
    instructions = {"AVX2": _AVX2, "AVX512": _AVX512}.get(torch.backends.cpu.get_cpu_capability())
    if instructions is None or sys.platform != "linux":
        return None
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    for_bf16 = ["-mavx512bf16"] * has_bf16() + ["-mamx-tile", "-mamx-bf16"] * has_amx()
    try:
        return ctypes.CDLL(_build([*compiler, *_OPTIONS, *instructions, *for_bf16]))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().partition("\n")[0]
        announce(
            f"Experts run on torch's kernels, which is slower, because ours could not be built: {cause} It needs GCC "
            "10 or newer (11 for AMX), as `c++` or in `CXX`, and a writable cache folder (`XDG_CACHE_HOME`)."
        )
        return None


def _build(command: list[str]) -> str:
    """Return the path of the library that `command` makes of the sources, from the cache if it is there."""
    sources = [file.read_bytes() for file in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])]
    key = hashlib.sha256(repr((command, sources, platform.libc_ver())).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "accelerate-kt"
    if not _is_whole(file := cache / f"grouped-{key}.so"):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:  # ranks may build at once, and any may be killed
            draft = Path(folder) / file.name
            subprocess.run(
                [*command, _SOURCES / "grouped.cpp", "-o", draft], check=True, capture_output=True, text=True
            )
            code = draft.read_bytes()
            draft.write_bytes(code + hashlib.sha256(code).digest())  # the loader ignores what follows a library
            draft.replace(file)
    return str(file)


def _is_whole(file: Path) -> bool:
    """Whether a cached library ends with its own checksum. One that a crash or a full disk cut short kills its user."""
    try:
        content = file.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]
