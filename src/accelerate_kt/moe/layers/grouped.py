"""Grouped experts: one module that stacks all its experts in 3-D weights, as Transformers' models do."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.kernels.precision import precision_of, without_autocast
from accelerate_kt.moe.layers.base import ExpertLayer, Slot
from accelerate_kt.moe.layers.lora import GroupedLora, is_param_wrapper
from accelerate_kt.moe.layers.placement import keep_on_host, remove_offload_hooks, substituted
from accelerate_kt.moe.layers.probe import DOWN, Formula, RoutedForward, infer_formula, run_with_post_norm
from accelerate_kt.moe.layers.shared_expert import SharedExpert
from accelerate_kt.moe.layers.split import FROZEN, FrozenExperts, Selection, Split, split_off
from accelerate_kt.moe.layers.usage import Load, load_of
from accelerate_kt.moe.ops.autograd import Options, require_untraced, run_experts
from accelerate_kt.moe.ops.few_tokens import is_few, run_few
from accelerate_kt.moe.ops.mlp import Projection
from accelerate_kt.moe.ops.recompute import ActivationCache
from accelerate_kt.moe.ops.streaming import Resident, Streamer
from accelerate_kt.moe.ops.transfer import CPU, transfer
from accelerate_kt.moe.parallel.dispatcher import Exchange, TokenDispatcher
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.weights.storage import local_weights
from accelerate_kt.patches.instances import GROUPED_CALL, GROUPED_FORWARD
from accelerate_kt.quantization.base import Weights
from accelerate_kt.utils.timing import Span


class GroupedExperts(ExpertLayer):
    """Runs a module that has `gate_up_proj` (or `up_proj`) and `down_proj`, each [experts, out, in] or transposed."""

    formula: Formula  # set by `find_layers`
    rows_per_token = 1  # that the block passes to the experts

    def __init__(self, name: str, module: nn.Module, up: str, lora_wrappers: list[nn.Module]) -> None:
        super().__init__(name, module, len(getattr(module, DOWN)))
        self._up = up
        names = (up, f"{up}_bias", DOWN, f"{DOWN}_bias")
        self._weights = [Slot(module, name) for name in names if module._parameters.get(name) is not None]
        # Only this module's own forward pass is replaced. A norm after the experts stays with the dense part.
        norm = module.post_expert_norm if getattr(module, "has_post_expert_norm", False) else nn.Identity()
        assert isinstance(norm, nn.Module)
        self.require_understood(
            [*module.named_parameters(), *module.named_buffers()],
            [*(slot.parameter for slot in self._weights), *norm.parameters()],
        )
        self._lora = GroupedLora(self, lora_wrappers)
        self._signature = inspect.signature(self.interface())
        self._caches = ActivationCache(), ActivationCache()  # the second for chosen experts
        self._resident: Resident | None = None
        self._shared: SharedExpert | None = None

    def find_formula(self) -> Formula:
        """Work out what the module's present `forward` computes, or raise if the engine cannot do the same."""
        with substituted({slot: self._whole(slot).parameter for slot in self._weights}):
            return infer_formula(self.name, self.module, self._up)

    def interface(self) -> RoutedForward:
        """Return a function whose parameters have the names by which the experts may be called."""
        return self.module.forward

    def slots(self) -> list[Slot]:
        return [*self._weights, *self._lora.slots(), *(split.frozen for split in self.splits.values())]

    def _whole(self, slot: Slot) -> Slot:
        return self.splits[slot].frozen if slot in self.splits else slot

    def separate(self, experts: list[int]) -> list[Slot]:
        if not experts:
            return self.slots()
        selection, adapters = Selection(experts, self.num_experts), self._lora.factors()
        if len(experts) < self.num_experts and self.is_chosen_in_full:
            if adapters:
                raise self._both_error()
            holder = FrozenExperts.under(self.module, FROZEN)
            splits = [Split(slot, Slot(holder, slot.name), selection) for slot in self._weights]
        elif len(experts) < self.num_experts:
            splits = [
                Split(slot, self._frozen_factor(name, adapter), selection._replace(in_columns=name.endswith("B")))
                for name, adapter, slot in adapters
                if any(other.parameter.requires_grad for _, same, other in adapters if same == adapter)
            ]
        else:
            splits = []
        for split in splits:
            if split.chosen not in self.splits:
                split_off(split)
                self.splits[split.chosen] = split
                keep_on_host([split.frozen])
        return [split.frozen for split in self.splits.values()]

    def split_copy(self, adapter: str, source: str) -> None:
        """Split a new adapter as the adapter `source` is split, and give it that one's frozen part."""
        factors = {(name, each): slot for name, each, slot in self._lora.factors()}
        for (name, each), slot in factors.items():
            if each == adapter and (like := self.splits.get(factors.get((name, source), slot))):
                split_off(split := Split(slot, self._frozen_factor(name, adapter), like.selection))
                split.frozen.module.register_parameter(
                    adapter, nn.Parameter(like.frozen.parameter.detach().clone(), False)
                )
                keep_on_host([split.frozen])
                self.splits[slot] = split

    def _frozen_factor(self, name: str, adapter: str) -> Slot:
        return Slot(FrozenExperts.under(FrozenExperts.under(self.module, FROZEN), name), adapter, is_adapter=True)

    def _both_error(self) -> ValueError:
        return ValueError(
            f"`kt_trainable_experts` trains the chosen experts of `{self.name}` in full or with LoRA, but they have "
            "both weights that train and an adapter. Freeze the weights before `prepare`, or leave the adapter out."
        )

    def watching_routing(self, watch: Callable[[Tensor], None]) -> AbstractContextManager[object]:
        def before_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            topk_ids = self._signature.bind(*args, **kwargs).args[1]
            watch(topk_ids.reshape(-1, topk_ids.shape[-1]))

        return self.module.register_forward_pre_hook(before_call, with_kwargs=True)

    def take_over(self, lora_wrappers: list[nn.Module]) -> None:
        if lora_wrappers and self._weights[0] in self.splits:
            raise self._both_error()
        if GROUPED_CALL.name not in vars(self.module):
            GROUPED_CALL.install(self.module, guard := _ForwardGuard(self))
            GROUPED_FORWARD.install(self.module, guard.run)
        self._lora = GroupedLora(self, lora_wrappers)
        self._lora.take_over()

    def trial(self, tokens: int, dtype: torch.dtype, streamer: Streamer | None) -> list[Tensor]:
        stacks = self._stored_weights()
        experts = self._trial_size(sum(stack.shape[1:].numel() for stack in stacks))
        up, down = (
            self._as_in_job(stack, experts, self._whole_weight(name).requires_grad, self._lora.rank_on(name))
            for stack, name in zip(stacks, (self._up, DOWN), strict=True)
        )
        topk_ids = torch.arange(experts, device="cpu").expand(tokens, -1)
        run = functools.partial(run_experts, activation=self.formula.activation_of(self.module), down=down)

        def on(inputs: Tensor, bias: Tensor) -> Tensor:
            topk_weights = inputs.new_ones(topk_ids.shape) / experts
            return run(inputs, topk_ids, topk_weights, up._replace(bias=bias), options=Options(streamer))

        return self._run_trial(on, [up, down], tokens, dtype, streamer)

    def _whole_weight(self, name: str) -> nn.Parameter:
        return self._whole(Slot(self.module, name)).parameter

    def _stored_weights(self) -> list[Weights]:
        """Return this rank's two weights for all its experts, as [experts, out, in]."""
        stacks = (local_weights(self._whole_weight(name).detach()) for name in (self._up, DOWN))
        return [self.formula.projection(stack, None).weight for stack in stacks]

    def frozen_experts(self) -> list[int]:
        if any(self._whole_weight(name).requires_grad for name in (self._up, DOWN)):
            return []
        trained = split.selection.experts if (split := self.splits.get(self._weights[0])) else ()
        return [expert for expert in self.local_experts if expert not in trained]

    def keep_on_gpu(self, experts: list[int]) -> None:
        assert self.streamer is not None
        self.gpu_experts, self._resident = experts, None
        if experts:
            self._resident = Resident(self.streamer, [expert - self.local_experts.start for expert in experts])
            self._resident.hold(self._stored_weights())

    def overlap_shared_expert(self, parents: Mapping[nn.Module, nn.Module]) -> None:
        """Have the GPU compute the block's shared expert, if any, while the host computes these. Safe to repeat."""
        block = parents.get(self.module)
        while block is not None and is_param_wrapper(block):
            block = parents.get(block)
        if self._shared is None and block is not None:
            self._shared = SharedExpert.of(block, self.module)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Map hidden states [..., hidden], with top-k indices and weights [..., top_k], to [..., hidden]."""
        if kwargs or len(args) != 3:
            call = self._signature.bind(*args, **kwargs)
            if call.kwargs or len(args := call.args) != 3:
                raise TypeError(
                    f"The expert engine can run `{self.name}` only on (hidden_states, top_k_index, top_k_weights). "
                    "Apply any further argument outside the experts."
                )
        tokens, topk_ids, topk_weights = (each if each.ndim == 2 else each.reshape(-1, each.shape[-1]) for each in args)
        with Span("layer"):
            run = functools.partial(self._run, count=tokens.shape[0] // self.rows_per_token)
            result = run_with_post_norm(self.module, self.num_experts, run, tokens, topk_ids, topk_weights)
        return result if args[0].ndim == 2 else result.reshape(args[0].shape)

    def _run(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, count: int) -> Tensor:
        """Bring the rows, which stand for `count` tokens, to the engine, and its result back."""
        require_untraced()  # before the indices are read
        if topk_ids.shape != topk_weights.shape or topk_ids.shape[0] != tokens.shape[0]:
            raise ValueError(
                f"`{self.name}` got {len(tokens)} tokens with expert indices {tuple(topk_ids.shape)} and routing "
                f"weights {tuple(topk_weights.shape)}. Pass one weight for each index, and one row of each for "
                "each token."
            )
        self.usage.begin_pass()
        self.freeze_unchosen()
        inputs, scales = tokens.to(precision_of(tokens)), topk_weights
        meanwhile = self._shared.start if self._shared else None
        if self.streamer is None:
            inputs, scales, topk_ids = transfer(CPU, inputs, scales, topk_ids, meanwhile=meanwhile)
        else:
            inputs, scales = transfer(self.streamer.device, inputs, scales)
            (topk_ids,) = transfer(CPU, topk_ids, meanwhile=meanwhile)
        topk_ids = topk_ids.long().contiguous()
        needs_grad = torch.is_grad_enabled() and (inputs.requires_grad or scales.requires_grad or self.trains())
        if needs_grad and self.ranks is None:
            # These are saved, and the caller may overwrite its own: `h += experts(h)`.
            inputs = inputs.clone() if inputs is tokens else inputs
            scales = scales.clone() if scales is topk_weights else scales
        # A step of generation reads a few experts, and must not wait for a disk that is busy with all the others.
        uses_most = topk_ids.numel() >= 2 * self.num_experts
        if uses_most:
            self.prefetcher.before_forward()
        with without_autocast(inputs):
            result = self._run_parts(inputs, topk_ids, scales, count, needs_grad)
        if uses_most:
            self.prefetcher.before_backward_of(result)
        return transfer(tokens.device, result)[0].to(tokens.dtype)

    def _run_parts(self, inputs: Tensor, topk_ids: Tensor, scales: Tensor, count: int, needs_grad: bool) -> Tensor:
        """Run the module's stacks, or else the frozen ones and then those of the chosen experts."""
        error = self.formula.routing.error_for(self.name, self.num_experts, topk_ids, scales)
        if error and self.ranks is None:
            raise ValueError(error)
        parts, results = [(self.module, topk_ids)], []
        if split := self.splits.get(self._weights[0]):
            rows = _rows_in(split.selection.experts, topk_ids)
            parts = [(split.frozen.module, topk_ids.where(rows < 0, -1)), (self.module, rows)]
        load = own_load = load_of(topk_ids, self.num_experts)
        for index, (holder, ids) in enumerate(parts):
            dispatcher = None
            if self.ranks is not None:
                exchange = Exchange(self.ranks, self.name, tokens_on_device=self.streamer is not None)
                experts = len(getattr(holder, DOWN))
                dispatcher = TokenDispatcher(
                    exchange, ids, experts, inputs.device, needs_grad, error, own_load.tolist()
                )
                load = np.sum(dispatcher.loads, 0)
            if index == 0:
                self.usage.add(count, own_load, load)
                if self.awaits_routing:
                    self.keep_busiest_on_gpu(len(self.gpu_experts))
            is_frozen = self._resident and not any(getattr(holder, name).requires_grad for name in (self._up, DOWN))
            options = Options(
                self.streamer,
                self._caches[index] if self.caches_activations else None,
                dispatcher,
                (self._lora.dropout_on(self._up), self._lora.dropout_on(DOWN)),
                self._lora.trained_experts(),
                self._resident if is_frozen and index == 0 else None,
            )
            results.append(self._run_stacks(holder, inputs, ids, scales, load, options))
        return sum(results[1:], results[0])

    def _run_stacks(
        self, holder: nn.Module, inputs: Tensor, ids: Tensor, scales: Tensor, load: Load, options: Options
    ) -> Tensor:
        dispatcher, names, is_transposed = options.dispatcher, (self._up, DOWN), self.formula.is_transposed
        exchange, activation = dispatcher.exchange if dispatcher else None, self.formula.activation_of(self.module)
        projections = [self._projection(holder, name) for name in names]
        # All that decides this is the same on every rank, since the two paths exchange different parts of the adapters.
        is_on_host = self.streamer is None or (self.streamer.threshold > load.max() and not self.streamer.has_residents)
        if is_on_host and not any(options.dropout) and is_few(int(load.sum()), self.num_experts, inputs.dtype):
            used = load.nonzero()[0].tolist()
            adapters = [self._lora.for_few(name, is_transposed, exchange, used) for name in names]
            return run_few(inputs, ids, scales, list(zip(projections, adapters, strict=True)), activation, dispatcher)
        with Span("adapters", None if exchange else "host_experts"):
            up, down = (
                self._lora.added_to(*pair, is_transposed, exchange) for pair in zip(projections, names, strict=True)
            )
        return run_experts(inputs, ids, scales, up, activation, down, options)

    def _projection(self, holder: nn.Module, name: str) -> Projection:
        weight, bias = self.weight_for_pass(Slot(holder, name)), holder._parameters.get(f"{name}_bias")
        if isinstance(weight, DTensor) != (self.ranks is not None):
            raise RuntimeError(f"`{self.name}.{name}` was replaced after `prepare`. Change the model before `prepare`.")
        return self.formula.projection(local_weights(weight), None if bias is None else local(bias))


def _rows_in(experts: Sequence[int], topk_ids: Tensor) -> Tensor:
    """Replace each index by its place in the sorted `experts`, or by -1 if it is not among them."""
    known = torch.tensor(experts, device="cpu")
    rows = torch.searchsorted(known, topk_ids.contiguous()).clamp_(max=len(known) - 1)
    return rows.where(known[rows] == topk_ids, -1)


class _ReachedEngine(BaseException):
    """Ends a probe. It is no `Exception`, which the code in between might catch."""


class _ForwardGuard:
    """Sends the module's calls to the engine, whatever another library later assigns to its `forward`."""

    def __init__(self, layer: GroupedExperts) -> None:
        self._layer, self._is_probing = layer, False
        self._accepted: object = self.run

    def run(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._is_probing:
            raise _ReachedEngine
        return self._layer.forward(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._layer.module
        if module.forward != self._accepted:
            self._take_back()
        return type(module)._call_impl(module, *args, **kwargs)

    @torch.compiler.disable
    def _take_back(self) -> None:
        """Replace a new `forward` by the engine's, or raise if they differ. A wrapper that calls the engine stays."""
        layer, module = self._layer, self._layer.module
        with torch.inference_mode(False):
            remove_offload_hooks({slot.module for slot in layer.slots()})
            keep_on_host(layer.slots())
        self._is_probing = True
        try:
            layer.formula = layer.find_formula()
            GROUPED_FORWARD.install(module, self.run)
        except _ReachedEngine:
            pass
        finally:
            self._is_probing = False
        self._accepted = module.forward
