"""A sharded model's FSDP2 units."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from accelerate_kt.patching.checks import marker


def root_unit(model: nn.Module) -> Any:
    """Or None. Of a compiled model it is the wrapper or the model inside, whichever was sharded."""
    return next((each for each in (model, marker(model, "_orig_mod")) if isinstance(each, FSDPModule)), None)


def is_sharded(model: nn.Module) -> bool:
    return root_unit(model) is not None


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, `parameters()` gives FSDP2's gathered copies, not the optimizer's."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def managed_parameters(model: nn.Module) -> Iterator[Any]:
    """torch's private record of each sharded parameter."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = marker(state, "_fsdp_param_groups")
            for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
                yield from group.fsdp_params
