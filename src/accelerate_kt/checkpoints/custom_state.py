"""Reading the state of objects that were registered for checkpointing. Upstream unpickles it without any limit."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch


def file_name(index: int) -> str:
    return f"custom_checkpoint_{index}.pkl"


def read(path: Path, weights_only: bool) -> Any:
    """Load tensors, NumPy's numbers and Python's plain containers, unless the user allows more."""
    numpy = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0], np.ndarray, np.dtype]
    plain = {*numpy, *(type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"), frozenset, range}
    try:
        with torch.serialization.safe_globals(list(plain - set(torch.serialization.get_safe_globals()))):  # type: ignore[arg-type]
            return torch.load(path, map_location="cpu", weights_only=weights_only)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds more than tensors and plain values, and reading it could run code, so nothing was loaded. "
            "Allow your own classes with `torch.serialization.add_safe_globals`. Or, if you trust the checkpoint, "
            "pass `load_kwargs={'weights_only': False}` to `load_state`."
        ) from error
