"""What the two kinds of expert layer have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from accelerate_kt.experts.ranks import HostRanks

_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Slot(NamedTuple):
    """Where a host parameter is registered. Splitting replaces the parameter, but not its slot."""

    module: nn.Module
    name: str
    is_adapter: bool = False
    expert: int | None = None  # None if the parameter holds every expert's values

    @property
    def parameter(self) -> nn.Parameter:
        parameter = self.module._parameters[self.name]
        assert parameter is not None
        return parameter


class ExpertLayer(ABC):
    """The routed experts of one layer."""

    def __init__(self, name: str, module: nn.Module, num_experts: int) -> None:
        self.name, self.module, self.num_experts = name, module, num_experts
        self.ranks: HostRanks | None = None  # set once the experts are split
        self.first_digests: dict[Slot, int] = {}  # of the weights as they were loaded

    @property
    def local_experts(self) -> range:
        return range(self.num_experts) if self.ranks is None else self.ranks.parts(self.num_experts)[self.ranks.rank]

    @abstractmethod
    def slots(self) -> list[Slot]:
        """Every parameter that stays on the host."""

    @abstractmethod
    def take_over(self) -> None:
        """Send the experts' forward passes to the engine."""

    def trains(self) -> bool:
        return any(slot.parameter.requires_grad for slot in self.slots())

    def require_understood(self, tensors: Iterable[tuple[str, torch.Tensor]], known: Iterable[nn.Parameter]) -> None:
        """Running without a tensor, such as a scale, would raise nothing and train the wrong thing."""
        known_ids = {id(parameter) for parameter in known}
        for name, tensor in tensors:
            if hasattr(tensor, "device_mesh") or getattr(self.module, "_is_expert_parallel", False):
                raise ValueError(
                    f"`{self.name}` is already split between ranks. Load the model without `distributed_config` or "
                    "`tp_plan`, and do not shard it yourself: with KT on, `prepare` splits the experts."
                )
            if id(tensor) not in known_ids or type(tensor) is not nn.Parameter or tensor.dtype not in _PLAIN_TYPES:
                raise ValueError(
                    f"The expert engine does not understand `{self.name}.{name}` ({type(tensor).__name__}, "
                    f"{tensor.dtype}). It runs unquantised linear weights, their biases and LoRA adapters. Load the "
                    "experts dequantised, move that tensor out of them, or leave this module on the accelerator by "
                    "naming only the others in `kt_expert_modules`."
                )
