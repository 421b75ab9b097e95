"""Making FSDP2 gather a parameter as bytes. torch has one precision policy for a unit, and none for a parameter."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from accelerate_kt.fsdp2.units import managed_parameters


def gather_verbatim(model: nn.Module, parameters: list[Tensor]) -> None:
    wanted = set(map(id, parameters))
    for managed in managed_parameters(model):
        if id(managed.sharded_param) in wanted:
            managed.__class__ = _Verbatim


class _Verbatim(FSDPParam):
    def init_dtype_attrs(self, *args: Any, **kwargs: Any) -> None:
        super().init_dtype_attrs(*args, **kwargs)
        self.param_dtype = None

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        # Some packed bytes read as NaN, which a copy between floats need not preserve. And gloo cannot send FP8.
        return [part.view(torch.uint8) for part in super().all_gather_inputs]

    def init_all_gather_outputs(self, numels: list[int], dtypes: list[torch.dtype], *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        dtype = self.sharded_param.dtype
        super().init_all_gather_outputs([size // dtype.itemsize for size in numels], [dtype], *args, **kwargs)
