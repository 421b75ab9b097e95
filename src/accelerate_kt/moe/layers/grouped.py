"""Grouped experts: one module that stacks all its experts in 3-D weights, as Transformers' models do."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.kernels.precision import precision_of, without_autocast
from accelerate_kt.moe.layers.base import ExpertLayer, Slot
from accelerate_kt.moe.layers.lora import GroupedLora
from accelerate_kt.moe.layers.placement import keep_on_host, remove_offload_hooks
from accelerate_kt.moe.layers.probe import DOWN, Formula, RoutedForward, infer_formula, run_with_post_norm
from accelerate_kt.moe.ops.autograd import Options, require_untraced, run_experts
from accelerate_kt.moe.ops.mlp import Projection
from accelerate_kt.moe.ops.recompute import ActivationCache
from accelerate_kt.moe.ops.streaming import Streamer
from accelerate_kt.moe.parallel.dispatcher import Exchange, TokenDispatcher
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.weights.storage import local_weights
from accelerate_kt.patches.instances import GROUPED_CALL, GROUPED_FORWARD


class GroupedExperts(ExpertLayer):
    """Runs a module that has `gate_up_proj` (or `up_proj`) and `down_proj`, each [experts, out, in] or transposed."""

    formula: Formula  # set by `find_layers`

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
        self._cache = ActivationCache()

    def find_formula(self) -> Formula:
        """Work out what the module's present `forward` computes, or raise if the engine cannot do the same."""
        return infer_formula(self.name, self.module, self._up)

    def interface(self) -> RoutedForward:
        """Return a function whose parameters have the names by which the experts may be called."""
        return self.module.forward

    def slots(self) -> list[Slot]:
        return self._weights + self._lora.slots()

    def take_over(self, lora_wrappers: list[nn.Module]) -> None:
        if GROUPED_CALL.name not in vars(self.module):
            GROUPED_CALL.install(self.module, guard := _ForwardGuard(self))
            GROUPED_FORWARD.install(self.module, guard.run)
        self._lora = GroupedLora(self, lora_wrappers)
        self._lora.take_over()

    def trial(self, tokens: int, dtype: torch.dtype, streamer: Streamer | None) -> list[Tensor]:
        stacks = [local_weights(getattr(self.module, name).detach()) for name in (self._up, DOWN)]
        up, down = (self.formula.projection(stack, None) for stack in stacks)
        experts = self._trial_size(sum(stack.shape[1:].numel() for stack in stacks))
        topk_ids = torch.arange(experts, device="cpu").expand(tokens, -1)
        run = functools.partial(run_experts, activation=self.formula.activation_of(self.module), down=down)

        def on(inputs: Tensor, bias: Tensor) -> Tensor:
            topk_weights = inputs.new_ones(topk_ids.shape) / experts
            return run(inputs, topk_ids, topk_weights, up._replace(bias=bias), options=Options(streamer))

        return self._run_trial(on, up.weight, tokens, dtype, streamer)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Map hidden states [..., hidden], with top-k indices and weights [..., top_k], to [..., hidden]."""
        call = self._signature.bind(*args, **kwargs)
        if call.kwargs or len(call.args) != 3:
            raise TypeError(
                f"The expert engine can run `{self.name}` only on (hidden_states, top_k_index, top_k_weights). "
                "Apply any further argument outside the experts."
            )
        tokens, topk_ids, topk_weights = (tensor.reshape(-1, tensor.shape[-1]) for tensor in call.args)
        return run_with_post_norm(self.module, self._run, tokens, topk_ids, topk_weights).reshape(call.args[0].shape)

    def _run(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        require_untraced()  # before the indices are read
        if topk_ids.shape != topk_weights.shape or len(topk_ids) != len(tokens):
            raise ValueError(
                f"`{self.name}` got {len(tokens)} tokens with expert indices {tuple(topk_ids.shape)} and routing "
                f"weights {tuple(topk_weights.shape)}. Pass one weight for each index, and one row of each for "
                "each token."
            )
        inputs, scales = tokens.to(precision_of(tokens)).to(self.token_device), topk_weights.to(self.token_device)
        topk_ids, exchange, dispatcher = topk_ids.cpu().long(), None, None
        needs_grad = torch.is_grad_enabled() and (inputs.requires_grad or scales.requires_grad or self.trains())
        error = self.formula.routing.error_for(self.name, self.num_experts, topk_ids, scales)
        if self.ranks is not None:
            exchange = Exchange(self.ranks, self.name, tokens_on_device=self.streamer is not None)
            dispatcher = TokenDispatcher(exchange, topk_ids, self.num_experts, inputs.device, needs_grad, error)
        elif error:
            raise ValueError(error)
        elif needs_grad:  # these are saved, and the caller may overwrite its own, as in `h += experts(h)`
            inputs = inputs.clone() if inputs is tokens else inputs
            scales = scales.clone() if scales is topk_weights else scales
        dropout = self._lora.dropout_on(self._up), self._lora.dropout_on(DOWN)
        options = Options(self.streamer, self._cache if self.caches_activations else None, dispatcher, dropout)
        # A step of generation reads a few experts, and must not wait for a disk that is busy with all the others.
        uses_most = topk_ids.numel() >= 2 * self.num_experts
        if uses_most:
            self.prefetcher.before_forward()
        with without_autocast(inputs):
            up, down = self._projection(self._up, exchange), self._projection(DOWN, exchange)
            result = run_experts(inputs, topk_ids, scales, up, self.formula.activation_of(self.module), down, options)
        if uses_most:
            self.prefetcher.before_backward_of(result)
        return result.to(tokens.device).to(tokens.dtype)

    def _projection(self, name: str, exchange: Exchange | None) -> Projection:
        weight, bias = self.weight_for_pass(Slot(self.module, name)), getattr(self.module, f"{name}_bias", None)
        if isinstance(weight, DTensor) != (exchange is not None):
            raise RuntimeError(f"`{self.name}.{name}` was replaced after `prepare`. Change the model before `prepare`.")
        projection = self.formula.projection(local_weights(weight), None if bias is None else local(bias))
        return self._lora.added_to(projection, name, self.formula.is_transposed, exchange)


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
