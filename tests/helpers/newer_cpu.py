"""The compiled kernel as a newer CPU would run it, with that CPU's instructions in software."""

import ctypes
import hashlib
from pathlib import Path

import torch

from accelerate_kt.kernels import bindings, build, precision

HEADER = Path(__file__).with_suffix(".h")


def pretend(monkeypatch, with_amx):
    """Swap in that kernel, and return a set that gains each call's function and dtype. Off x86, change nothing."""
    called = set()
    if build.library() is None:
        return called
    edition = hashlib.sha256(HEADER.read_bytes()).hexdigest()  # a build is cached by its command
    flags = ["-include", str(HEADER), f"-DEDITION={edition}", "-Wno-psabi", *["-DWITH_AMX"] * with_amx]
    flags.append("-fno-gnu-unique")  # or all builds in a process share the first one's tables of functions
    library, call = ctypes.CDLL(build._build(["c++", *build._OPTIONS, *build._AVX2, *flags])), bindings._call

    def call_with_dirty_scratch(name, dtype, *arguments):
        # All ones is a NaN, so whatever is summed without having been written shows.
        bindings._thread.scratch = torch.full((torch.get_num_threads(), library.scratch_size()), 255, dtype=torch.uint8)
        called.add((name, dtype))
        call(name, dtype, *arguments)

    monkeypatch.setattr(bindings, "_thread", bindings._PerThread())
    monkeypatch.setattr(bindings, "_call", call_with_dirty_scratch)
    monkeypatch.setattr(bindings, "library", lambda: library)
    monkeypatch.setattr(bindings, "has_bf16", lambda: True)
    monkeypatch.setattr(precision, "_has_fast_bf16", lambda: True)
    return called
