"""Builds the simulator's native library on first use, and loads it."""

import ctypes
import functools
import hashlib
import importlib.metadata
import os
import subprocess
from pathlib import Path

from filelock import FileLock

_SOURCES = Path(__file__).parent / "native"
_CACHE = Path(__file__).parents[2] / ".simulated_cuda_cache"


@functools.cache
def library():
    torch = importlib.metadata.distribution("torch")
    folder = Path(torch.locate_file("torch"))
    if (folder / "lib" / "libtorch_cuda.so").exists():
        raise ImportError(f"The simulated GPU needs a CPU build of torch, and {folder} is built for CUDA. Install one.")
    sources = b"".join(file.read_bytes() for file in sorted(_SOURCES.iterdir()))
    file = _CACHE / f"{hashlib.sha256(sources + f'{folder} {torch.version}'.encode()).hexdigest()[:16]}.so"
    _CACHE.mkdir(exist_ok=True)
    with FileLock(_CACHE / "lock"):
        if not file.exists():
            _compile(folder, file)
    loaded = ctypes.CDLL(str(file))
    loaded.sim_get.restype = loaded.sim_used.restype = ctypes.c_int64
    return loaded


def _compile(torch, file):
    partial = file.with_suffix(".partial")
    flags = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{torch / 'include'}"]
    linking = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, _SOURCES / "library.cpp", "-o", partial, *linking], check=True
    )
    partial.replace(file)
