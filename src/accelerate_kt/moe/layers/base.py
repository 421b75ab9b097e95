"""The base class of the two kinds of expert layer: grouped experts, and experts in a `ModuleList`."""

import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.moe.layers.lean import accumulating_stochastically
from accelerate_kt.moe.layers.split import Split
from accelerate_kt.moe.layers.usage import Usage
from accelerate_kt.moe.ops.mlp import Projection
from accelerate_kt.moe.ops.streaming import Streamer
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.weights.lazy import LazyParameter
from accelerate_kt.moe.weights.prefetch import Prefetcher
from accelerate_kt.moe.weights.states import upcast
from accelerate_kt.moe.weights.storage import compact_storage, quantized_storage, storage_format
from accelerate_kt.patches.instances import LORA_MERGE
from accelerate_kt.patching.checks import marker
from accelerate_kt.quantization.base import Weights
from accelerate_kt.quantization.registry import StorageFormat, format_name
from accelerate_kt.utils import write_tracking
from accelerate_kt.utils.record import update_record

_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_TRIAL_WEIGHTS = 2**27  # enough groups for a streamer to use a buffer twice


class Slot(NamedTuple):
    """Where a host parameter is registered. Sharding replaces the parameter, but not its slot."""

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
    """The routed experts of one layer: where their parameters are, and how and where they run."""

    def __init__(self, name: str, module: nn.Module, num_experts: int) -> None:
        self.name, self.module, self.num_experts = name, module, num_experts
        self.ranks: ExpertParallelGroup | None = None  # set once the experts are sharded
        self.is_materialized = False  # whether `materialize` has given its weights their state before
        self.requested_format: StorageFormat | None = None  # that the user chose for frozen weights
        self.keeps_checkpoint_format = False  # a quantized checkpoint's experts are then never dequantized to train
        self.cache_folder: Path | None = None  # `kt_expert_cache`
        self.prefetcher = Prefetcher()
        self.caches_activations = False  # under gradient checkpointing
        self.is_prepared = False  # whether `prepare` has seen it
        self.streamer: Streamer | None = None
        self.usage = Usage(num_experts)
        self.gpu_experts: list[int] = []  # of this rank's, for `kt_num_gpu_experts`
        self.awaits_routing = False  # those are a guess, which the next pass corrects
        self.is_lean = False  # `kt_expert_optimizer`
        self.chosen: list[int] | None = None  # by `kt_trainable_experts`
        self.is_chosen_in_full = False  # and not for LoRA. Those experts are never quantized.
        self.splits: dict[Slot, Split] = {}  # of stacked parameters, by their chosen part
        self.unchosen: list[Slot] = []

    @property
    def local_experts(self) -> range:
        """The indices of the experts that this rank holds."""
        return range(self.num_experts) if self.ranks is None else self.ranks.parts(self.num_experts)[self.ranks.rank]

    @abstractmethod
    def slots(self) -> list[Slot]:
        """Return the slot of every parameter that stays on the host."""

    @abstractmethod
    def take_over(self, lora_wrappers: list[nn.Module]) -> None:
        """Send the experts' forward passes to the engine. Safe to repeat."""

    @abstractmethod
    def trial(self, tokens: int, dtype: torch.dtype, streamer: Streamer | None) -> list[Tensor]:
        """Run some of this rank's experts on `tokens` seeded tokens each, forward and backward, to check or time them.

        They have the job's format, and the gradients of its adapters or weights are computed too. Returns
        the outputs, the tokens' gradient and a bias's gradient, on the host.
        """

    @abstractmethod
    def watching_routing(self, watch: Callable[[Tensor], None]) -> AbstractContextManager[object]:
        """Inside a `with` block, show `watch` the experts [tokens, top_k] to which this rank's tokens are routed."""

    @abstractmethod
    def separate(self, experts: list[int]) -> list[Slot]:
        """Give these experts their own parameters, if they share any that train. Returns the others' slots."""

    @abstractmethod
    def keep_on_gpu(self, experts: list[int]) -> None:
        """Copy these of this rank's experts to the streamer's device, in place of any others, and run them there."""

    @abstractmethod
    def frozen_experts(self) -> list[int]:
        """Return this rank's experts whose matrices do not train."""

    def keep_busiest_on_gpu(self, count: int) -> None:
        """Keep the frozen experts on the GPU that have had the most tokens so far."""
        self.awaits_routing = not self.usage.load.any()
        busiest = sorted(sorted(self.frozen_experts(), key=lambda expert: -self.usage.load[expert])[:count])
        if busiest != self.gpu_experts:
            for slot in self.matrix_slots():
                _make_trackable(slot.parameter)
            self.keep_on_gpu(busiest)

    def choose(self, experts: list[int], in_full: bool) -> None:
        """Train only these experts from now on: their own weights if `in_full`, and else their adapters."""
        self.chosen, self.is_chosen_in_full = experts, in_full
        self.unchosen = self.separate(experts)
        self.freeze_unchosen()

    def freeze_unchosen(self) -> None:
        """Freeze the experts that were not chosen. PEFT unfreezes an adapter whenever it enables that again."""
        for slot in self.unchosen:
            if slot.parameter.requires_grad:
                slot.parameter.requires_grad_(False)

    def make_lean(self) -> None:
        """Under `kt_expert_optimizer: lean`, hold the matrices that train in bf16, and mark them for that optimizer."""
        for slot in self.matrix_slots() if self.is_lean else ():
            if slot.parameter.requires_grad:
                if slot.parameter.dtype != torch.bfloat16:
                    slot.parameter.data, slot.parameter.grad = slot.parameter.data.bfloat16(), None
                self._mark_lean(slot)

    def _mark_lean(self, slot: Slot) -> None:
        update_record(slot.parameter, rounding_key=zlib.crc32(f"{self.name} {slot.expert} {slot.name}".encode()))

    def matrix_slots(self) -> list[Slot]:
        """Return the slots of the experts' weight matrices, without biases and adapters."""
        return [slot for slot in self.slots() if not slot.is_adapter and not slot.name.endswith("bias")]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the weights show to the model, however they are stored."""
        return self.matrix_slots()[0].parameter.dtype

    @property
    def token_device(self) -> torch.device:
        """The device on which tokens enter the engine, and travel between ranks."""
        return torch.device("cpu") if self.streamer is None else self.streamer.device

    @property
    def is_mapped(self) -> bool:
        """Whether this rank maps any of the weights from the expert cache."""
        return any((held := compact_storage(slot.parameter)) and held.is_mapped for slot in self.matrix_slots())

    def stored_as(self) -> set[str]:
        """Return the names of the formats in which this rank holds the weights."""
        held = [slot.parameter for slot in self.matrix_slots() if slot.parameter.numel()]
        return {format_name(storage_format(p)) for p in held}

    def upcast_before_merging(self, wrapper: nn.Module, slots: Iterable[Slot]) -> None:
        """Make a PEFT layer's `merge` upcast these weights first, or most of its update would be rounded away."""
        LORA_MERGE.install(wrapper, functools.partial(self._merge, wrapper, list(slots)))

    def _merge(self, wrapper: Any, slots: list[Slot], *args: Any, **kwargs: Any) -> Any:
        for slot in slots:
            upcast(slot.parameter)
        return type(wrapper).merge(wrapper, *args, **kwargs)

    def weight_for_pass(self, slot: Slot) -> Tensor:
        """Return a weight to compute with. A downcast one that has since been unfrozen is upcast first."""
        weight = getattr(slot.module, slot.name)
        if weight.requires_grad and torch.is_grad_enabled() and weight.is_leaf:
            if held := quantized_storage(weight):
                raise self.untrainable_error(held.matrices.format)
            upcast(slot.parameter)
            if self.is_lean and not slot.is_adapter and weight.dtype == torch.bfloat16:
                self._mark_lean(slot)  # it may have been unfrozen or replaced since `prepare`
                return accumulating_stochastically(slot.parameter)
        elif self.gpu_experts:
            _make_trackable(slot.parameter)
        return getattr(slot.module, slot.name)

    def untrainable_error(self, storage: StorageFormat) -> ValueError:
        """Return the error for weights that have `requires_grad` in a quantized format."""
        return ValueError(
            f"The experts in `{self.name}` are stored as {format_name(storage)}, which cannot be trained, but they "
            "have `requires_grad`. Train adapters on them with PEFT, or freeze them with `requires_grad_(False)`. For "
            "full fine-tuning, set `kt_expert_weight_format` to bf16, or choose some in `kt_trainable_experts`."
        )

    def _trial_size(self, weights: int) -> int:
        return min(len(self.local_experts), max(1, _TRIAL_WEIGHTS // weights))

    def _as_in_job(self, weight: Weights, count: int, trains: bool, rank: int) -> Projection:
        """Return a projection of the first experts of `weight`, with an adapter of `rank` and the job's gradients."""
        weight, generator = weight[:count], torch.Generator().manual_seed(0)
        if trains and isinstance(weight, Tensor):
            weight = weight.detach().requires_grad_()
        if not rank:
            return Projection(weight)
        sizes = weight.shape[2], weight.shape[1]
        a, b = (torch.randn(count, rank + rank % 2, n, generator=generator, device="cpu").float() / n for n in sizes)
        return Projection(weight, None, a.requires_grad_(), b.mT.requires_grad_())

    def _run_trial(
        self,
        run: Callable[[Tensor, Tensor], Tensor],
        projections: list[Projection],
        tokens: int,
        dtype: torch.dtype,
        streamer: Streamer | None,
    ) -> list[Tensor]:
        """Do a `trial` with `run`, which takes tokens [tokens, in] and the first projection's bias."""
        generator, weight = torch.Generator().manual_seed(0), projections[0].weight
        inputs = torch.randn(tokens, weight.shape[2], generator=generator, device="cpu").to(dtype)
        bias = torch.zeros(weight.shape[:2], device="cpu", requires_grad=True)
        trained = [each for projection in projections for each in projection if getattr(each, "requires_grad", False)]
        with torch.enable_grad():
            inputs = inputs.to("cpu" if streamer is None else streamer.device).requires_grad_()
            outputs = run(inputs, bias)
            grads = torch.autograd.grad(outputs, [inputs, bias, *cast(list[Tensor], trained)], outputs.detach())
        return [tensor.detach().cpu() for tensor in (outputs, *grads[:2])]

    def trains(self) -> bool:
        """Whether any weight, bias or adapter has `requires_grad`."""
        return any(slot.parameter.requires_grad for slot in self.slots())

    def require_understood(self, tensors: Iterable[tuple[str, torch.Tensor]], known: Iterable[nn.Parameter]) -> None:
        """Raise unless each of the module's `tensors` is a `known`, plain floating-point parameter.

        Running without one of them, such as a scale, would raise nothing and train the wrong thing.
        """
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


def _make_trackable(parameter: Tensor) -> None:
    """Move a frozen, plain weight out of a mapped file, where a write would leave its copy on the GPU stale unseen."""
    if not parameter.requires_grad and compact_storage(parameter) is None:
        with torch.inference_mode(False), torch.no_grad():
            if (values := local(parameter)).numel() and write_tracking.track(values) is None:
                values.data = values.clone()
