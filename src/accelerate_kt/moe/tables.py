"""Keeps lookup tables on the host that a model declares too large for a GPU, such as Qwen4's n-gram embedding.

The model's own code takes the indices to the host, and the rows back.
"""

import functools

import torch
from torch import Tensor, nn

from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.patching.checks import marker
from accelerate_kt.utils.module_names import plain_name


def host_tables(model: nn.Module) -> dict[str, Slot]:
    """Return the parameters that the model lists in Transformers' `_no_placement_params`, by name."""
    declared = {name for module in model.modules() for name in marker(type(module), "_no_placement_params") or ()}
    return {
        f"{path}.{name}".lstrip("."): Slot(module, name)
        for path, module in (model.named_modules() if declared else ())
        for name, _ in module.named_parameters(recurse=False)
        if any(f".{plain_name(path)}.{name}".endswith(f".{ending}") for ending in declared)
    }


def keep_row_dtype(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Make the tables give rows in `dtype`, or in the type that they have now, also once they have fp32 masters."""
    for slot in host_tables(model).values():
        if dtype is not None or (slot.parameter.requires_grad and slot.parameter.itemsize < 4):
            slot.module.register_forward_hook(functools.partial(_cast_rows, dtype or slot.parameter.dtype))


def _cast_rows(dtype: torch.dtype, module: nn.Module, args: object, rows: Tensor) -> Tensor:
    return rows.to(dtype)
