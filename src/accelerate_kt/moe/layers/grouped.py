"""Experts stacked in 3-D weights, as in Transformers.

Keeping stacked experts on the engine when a library replaces their module's forward after `prepare`.
"""

import functools
import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.kernels.precision import precision_of, without_autocast
from accelerate_kt.moe.layers.base import ExpertLayer, Slot
from accelerate_kt.moe.layers.lora import GroupedLora
from accelerate_kt.moe.layers.placement import keep_on_host, undispatch
from accelerate_kt.moe.layers.probe import DOWN, gated_activation, infer_formula, up_name
from accelerate_kt.moe.ops.activation_cache import ActivationCache
from accelerate_kt.moe.ops.autograd import Options, require_untraced, run_experts
from accelerate_kt.moe.ops.mlp import Projection
from accelerate_kt.moe.ops.streaming import Streamer
from accelerate_kt.moe.parallel.dispatcher import Exchange, TokenDispatcher
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.weights.storage import local_weights


class GroupedExperts(ExpertLayer):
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
        self.formula = infer_formula(name, module, up)
        self._signature = inspect.signature(module.forward)
        self._retained = ActivationCache()

    def slots(self) -> list[Slot]:
        return self._weights + self._lora.slots()

    def take_over(self, lora_wrappers: list[nn.Module]) -> None:
        guard_forward(self)
        self._lora = GroupedLora(self, lora_wrappers)
        self._lora.take_over()

    def trial(self, tokens: int, dtype: torch.dtype, streamer: Streamer | None) -> list[Tensor]:
        stacks = [local_weights(getattr(self.module, name).detach()) for name in (self._up, DOWN)]
        up, down = (self.formula.projection(stack, None) for stack in stacks)
        experts = self._trial_size(sum(stack.shape[1:].numel() for stack in stacks))
        choices = torch.arange(experts, device="cpu").expand(tokens, -1)
        run = functools.partial(run_experts, activation=self.formula.activation_of(self.module), down=down)

        def on(inputs: Tensor, bias: Tensor) -> Tensor:
            weights = inputs.new_ones(choices.shape) / experts
            return run(inputs, choices, weights, up._replace(bias=bias), options=Options(streamer))

        return self._try(on, up.weight, tokens, dtype, streamer)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        call = self._signature.bind(*args, **kwargs)
        if call.kwargs or len(call.args) != 3:
            raise TypeError(
                f"The expert engine can run `{self.name}` only on (hidden_states, top_k_index, top_k_weights). "
                "Apply any further argument outside the experts."
            )
        states, choices, weights = call.args
        tokens, choices, weights = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (states, choices, weights))
        return gated_activation(self.module, self._run, tokens, choices, weights).reshape(states.shape)

    def _run(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        require_untraced()  # before the indices are read
        if choices.shape != weights.shape or len(choices) != len(tokens):
            raise ValueError(
                f"`{self.name}` got {len(tokens)} tokens with expert indices {tuple(choices.shape)} and routing "
                f"weights {tuple(weights.shape)}. Pass one weight for each index, and one row of each for each token."
            )
        inputs, scales = tokens.to(precision_of(tokens)).to(self.token_device), weights.to(self.token_device)
        choices, exchange, dispatcher = choices.cpu().long(), None, None
        needs_grad = torch.is_grad_enabled() and (inputs.requires_grad or scales.requires_grad or self.trains())
        objection = self.formula.routing.objection(self.name, self.num_experts, choices, scales)
        if self.ranks is not None:
            exchange = Exchange(self.ranks, self.name, tokens_on_device=self.streamer is not None)
            dispatcher = TokenDispatcher(exchange, choices, self.num_experts, inputs.device, needs_grad, objection)
        elif objection:
            raise ValueError(objection)
        elif needs_grad:  # the kernel keeps these, and the caller may overwrite its own, as in `h += experts(h)`
            inputs, scales = (new.clone() if new is old else new for new, old in [(inputs, tokens), (scales, weights)])
        options = Options(self.streamer, self._retained if self.retains else None, dispatcher)
        with without_autocast(inputs):
            up, down = self._projection(self._up, exchange), self._projection(DOWN, exchange)
            result = run_experts(inputs, choices, scales, up, self.formula.activation_of(self.module), down, options)
        return result.to(tokens.device).to(tokens.dtype)

    def _projection(self, name: str, exchange: Exchange | None) -> Projection:
        weight, bias = self.weight_for_pass(Slot(self.module, name)), getattr(self.module, f"{name}_bias", None)
        if isinstance(weight, DTensor) != (exchange is not None):
            raise RuntimeError(f"`{self.name}.{name}` was replaced after `prepare`. Change the model before `prepare`.")
        projection = self.formula.projection(local_weights(weight), None if bias is None else local(bias))
        return self._lora.added_to(projection, name, self.formula.is_transposed, exchange)


if TYPE_CHECKING:
    pass


def guard_forward(layer: "GroupedExperts") -> None:
    """Send the module's calls to the engine, now and whatever is later assigned to its `forward`. Safe to repeat."""
    attributes = vars(layer.module)
    if "_call_impl" not in attributes:
        # Not a forward pre-hook: torch has looked `forward` up by the time those run.
        attributes["_call_impl"] = guard = _Guard(layer)
        attributes["forward"] = guard.run


class _ReachedEngine(BaseException):
    """Ends a probe. It is no `Exception`, which the code in between might catch."""


class _Guard:
    def __init__(self, layer: "GroupedExperts") -> None:
        self._layer, self._is_probing = layer, False
        self._accepted: Any = self.run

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
        """A wrapper that calls the engine stays. The engine takes the place of anything else, if it can."""
        layer, module = self._layer, self._layer.module
        with torch.inference_mode(False):
            undispatch({slot.module for slot in layer.slots()})
            keep_on_host(layer.slots())
        self._is_probing = True
        try:
            layer.formula = infer_formula(layer.name, module, str(up_name(module)))
            module.forward = self.run
        except _ReachedEngine:
            pass
        finally:
            self._is_probing = False
        self._accepted = module.forward
