"""What the two kinds of expert layer have in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.moe.ops.streaming import Streamer
from accelerate_kt.moe.weights.lazy import LazyParameter, storage_of
from accelerate_kt.moe.weights.states import StorageFormat, format_name
from accelerate_kt.moe.weights.storage import compact_storage, quantized_storage, storage_format
from accelerate_kt.patching.checks import marker
from accelerate_kt.quantization.base import Weights

_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_TRIAL_WEIGHTS = 2**27  # enough groups for a streamer to use a buffer twice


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
        self.ranks: ExpertParallelGroup | None = None  # set once the experts are split
        self.is_settled = False  # whether its weights have been put into their form before
        self.form: StorageFormat | None = None  # that the user chose for frozen weights
        self.keeps_published = False  # a quantized checkpoint's experts are then never widened to train
        self.retains = False
        self.is_prepared = False
        self.streamer: Streamer | None = None

    @property
    def local_experts(self) -> range:
        return range(self.num_experts) if self.ranks is None else self.ranks.parts(self.num_experts)[self.ranks.rank]

    @abstractmethod
    def slots(self) -> list[Slot]:
        """Every parameter that stays on the host."""

    @abstractmethod
    def take_over(self, lora_wrappers: list[nn.Module]) -> None:
        """Send the experts' forward passes to the engine. Safe to repeat."""

    @abstractmethod
    def trial(self, tokens: int, dtype: torch.dtype, streamer: Streamer | None) -> list[Tensor]:
        """The outputs of some of this rank's experts on seeded tokens, and the gradients of those and of a bias."""

    def matrix_slots(self) -> list[Slot]:
        return [slot for slot in self.slots() if not slot.is_adapter and not slot.name.endswith("bias")]

    @property
    def asked_type(self) -> torch.dtype:
        return self.matrix_slots()[0].parameter.dtype

    @property
    def token_device(self) -> torch.device:
        return torch.device("cpu") if self.streamer is None else self.streamer.device

    def stored_as(self) -> set[str]:
        held = [slot.parameter for slot in self.matrix_slots() if slot.parameter.numel()]
        return {format_name(storage_format(p)) for p in held}

    def widen(self, slot: Slot) -> None:
        """Give a weight the type in which it was asked for, before it changes."""
        if held := compact_storage(slot.parameter):
            held.materialize()
            storage_of(slot.parameter)

    def widen_before_merging(self, wrapper: Any, slots: Iterable[Slot]) -> None:
        """Most of an adapter's update would be rounded away in a narrower form."""
        vars(wrapper)["merge"] = functools.partial(self._merge, wrapper, list(slots))

    def _merge(self, wrapper: Any, slots: list[Slot], *args: Any, **kwargs: Any) -> Any:
        for slot in slots:
            self.widen(slot)
        return type(wrapper).merge(wrapper, *args, **kwargs)

    def weight_for_pass(self, slot: Slot) -> Tensor:
        """Return a weight to compute with. One that has been unfrozen since it was narrowed is widened first."""
        weight = getattr(slot.module, slot.name)
        if weight.requires_grad and torch.is_grad_enabled() and weight.is_leaf:
            if held := quantized_storage(weight):
                raise self.untrainable(held.matrices.format)
            self.widen(slot)
        return getattr(slot.module, slot.name)

    def untrainable(self, form: StorageFormat) -> ValueError:
        return ValueError(
            f"The experts in `{self.name}` are stored as {format_name(form)}, which cannot be trained, but they have "
            "`requires_grad`. Train adapters on them with PEFT, or freeze them with `requires_grad_(False)`. For full "
            "fine-tuning, set `kt_expert_weight_format` to bf16."
        )

    def _trial_size(self, weights: int) -> int:
        return min(len(self.local_experts), max(1, _TRIAL_WEIGHTS // weights))

    def _try(
        self, run: Callable[[Tensor, Tensor], Tensor], weight: Weights, tokens: int, dtype: torch.dtype, streamer: Any
    ) -> list[Tensor]:
        """`run` takes the tokens, and a bias for `weight`."""
        inputs = torch.randn(tokens, weight.shape[2], generator=torch.Generator().manual_seed(0), device="cpu").to(
            dtype
        )
        bias = torch.zeros(weight.shape[:2], device="cpu", requires_grad=True)
        with torch.enable_grad():
            inputs = inputs.to("cpu" if streamer is None else streamer.device).requires_grad_()
            outputs = run(inputs, bias)
            grads = torch.autograd.grad(outputs, [inputs, bias], outputs.detach())
        return [tensor.detach().cpu() for tensor in (outputs, *grads)]

    def trains(self) -> bool:
        return any(slot.parameter.requires_grad for slot in self.slots())

    def require_understood(self, tensors: Iterable[tuple[str, torch.Tensor]], known: Iterable[nn.Parameter]) -> None:
        """Running without a tensor, such as a scale, would raise nothing and train the wrong thing."""
        known_ids = {id(parameter) for parameter in known}
        for name, tensor in tensors:
            if hasattr(tensor, "device_mesh") or marker(self.module, "_is_expert_parallel", False):
                raise ValueError(
                    f"`{self.name}` is already split between ranks. Load the model without `distributed_config` or "
                    "`tp_plan`, and do not shard it yourself: with KT on, `prepare` splits the experts."
                )
            if (
                id(tensor) not in known_ids
                or type(tensor) not in (nn.Parameter, LazyParameter)
                or tensor.dtype not in _PLAIN_TYPES
            ):
                raise ValueError(
                    f"The expert engine does not understand `{self.name}.{name}` ({type(tensor).__name__}, "
                    f"{tensor.dtype}). It runs linear weights, their biases and LoRA adapters. Switch KT on before "
                    "loading a quantized checkpoint, or load it dequantized. Otherwise move that tensor out of the "
                    "experts, or leave this module on the accelerator by naming only the others in `kt_expert_modules`."
                )
