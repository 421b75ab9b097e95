"""Works out what a module of grouped experts computes, by running its own forward pass beside the engine's.

A module that matches no formula of the engine's, or matches only for some routing, is refused.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.layers.gpu_only_code import drop_hub_kernels, gpu_device, on_any_device
from accelerate_kt.moe.layers.placement import substituted
from accelerate_kt.moe.ops.autograd import run_experts
from accelerate_kt.moe.ops.mlp import Activation, Projection, swiglu
from accelerate_kt.patching.checks import marker
from accelerate_kt.quantization.base import Weights

DOWN = "down_proj"
# From tokens [n, hidden], topk_ids [n, top_k] and topk_weights [n, top_k] to [n, hidden].
RoutedForward = Callable[[Tensor, Tensor, Tensor], Tensor]
_TOKEN_SIZES = (0.5, 2.0, 8.0, 32.0)  # large enough to reach a clamp, small enough to tell activations apart
_TOLERANCE, _GPU_TOLERANCE = 1e-4, 1e-2  # a GPU's kernel may multiply in TF32 or 16 bits
_ACTIVATIONS = {"silu": nn.SiLU(), "gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh"), "relu": nn.ReLU()}
# Routing weights that show cut-offs, absolute or relative to a token's largest weight, and clamps.
_WEIGHTS = ((1e-9, 2e-9), (1e-4, 3e-4), (0.02, 0.01), (0.9, 0.002), (0.03, 0.7), (0.0, 0.4), (30.0, 100.0))


class Routing(NamedTuple):
    """The unusual routing on which a module and the engine agree. In the engine, an unknown index adds nothing."""

    below: float = 0  # how many indices below 0 add nothing in the module too
    above: float = 1  # and how many after its last expert. Transformers marks an unused choice with the first.
    takes_negative_weights: bool = True

    def error_for(self, layer: str, experts: int, topk_ids: Tensor, topk_weights: Tensor) -> str | None:
        """Say why the engine would get this routing wrong, or return None. Both tensors are [tokens, top_k]."""
        lowest, highest = map(int, topk_ids.aminmax()) if topk_ids.numel() else (0, 0)
        if lowest < -self.below or highest >= experts + self.above:
            is_outside = (topk_ids < -self.below) | (topk_ids >= experts + self.above)
            if len(used := topk_ids[is_outside & (topk_weights.detach().cpu() != 0)]):
                return (
                    f"`{layer}` has {experts} experts, but a token was routed to index {int(used[0])}, which its own "
                    "forward pass does not simply skip. Fix the router, or compute such an expert (an identity, say) "
                    "outside this module and pass 0 as its weight."
                )
        if not self.takes_negative_weights and (topk_weights < 0).any():
            return (
                f"`{layer}` got a negative routing weight, which its own forward pass treats in a way that the expert "
                "engine does not. Change such weights before you pass them to this module."
            )
        return None


class _RoutingProbe:
    """Compares the two forward passes on small random batches. Use it under `torch.device("cpu")`."""

    def __init__(self, ours: RoutedForward, theirs: RoutedForward, experts: int, hidden: int, tolerance: float) -> None:
        self._ours, self._theirs = ours, theirs
        self._experts, self._hidden, self._tolerance = experts, hidden, tolerance
        self._generator = torch.Generator().manual_seed(1)

    def agrees_on_all_weights(self) -> bool:
        topk_weights = torch.tensor(_WEIGHTS, dtype=torch.float32)[:, : self._experts]
        topk_ids = torch.tensor([0, self._experts - 1])[: self._experts].repeat(len(topk_weights), 1)
        return self._agrees(topk_ids, topk_weights)

    def agrees_on_every_expert(self) -> bool:
        return all(self._agrees(topk_ids) for topk_ids in self._pairs(self._experts).split(32))

    def agrees_on_gradients(self) -> bool:
        """Compare the gradients of the tokens and of the routing weights. Values alone do not show a `detach`."""
        with torch.enable_grad():
            tokens, topk_ids, topk_weights = self._batch(self._pairs(4))
            inputs, grads = [tokens.requires_grad_(), topk_weights.requires_grad_()], []
            for forward in (self._ours, self._theirs):
                if not (outputs := forward(tokens.clone(), topk_ids, topk_weights.clone())).requires_grad:
                    return False
                try:
                    grads.append(torch.autograd.grad(outputs, inputs, tokens.detach(), materialize_grads=True))
                except RuntimeError:  # its own cannot train, so there is nothing to differ from
                    return True
        return all(self._are_close(*pair) for pair in zip(*grads, strict=True))

    def routing(self) -> Routing:
        """Find out which indices outside the experts the module skips, and whether it takes negative weights."""
        last = self._experts - 1
        return Routing(
            self._skipped(-1, -2, -100),
            self._skipped(last + 1, last + 2, 2 * last + 100),
            self._runs_and_agrees(self._pairs(1), -1),
        )

    def _skipped(self, first: int, *further: int) -> float:
        if not self._runs_and_agrees(torch.tensor([[0, first]])):
            return 0
        return math.inf if all(self._runs_and_agrees(torch.tensor([[0, index]])) for index in further) else 1

    def _runs_and_agrees(self, topk_ids: Tensor, sign: int = 1) -> bool:
        try:
            return self._agrees(topk_ids, sign * self._batch(topk_ids)[2])
        except Exception:  # the module's own refusal
            return False

    def _pairs(self, count: int) -> Tensor:
        first = torch.arange(count) % self._experts
        return torch.stack([first, (first + 1) % self._experts], 1)[:, : self._experts]

    def _batch(self, topk_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = torch.randn(len(topk_ids), self._hidden, generator=self._generator, dtype=torch.float32)
        topk_weights = torch.rand(topk_ids.shape, generator=self._generator, dtype=torch.float32) + 0.5
        return tokens * 2 / self._hidden**0.5, topk_ids, topk_weights

    def _agrees(self, topk_ids: Tensor, topk_weights: Tensor | None = None) -> bool:
        tokens, _, usual = self._batch(topk_ids)
        topk_weights = usual if topk_weights is None else topk_weights
        sizes = topk_weights.abs().amax(1, keepdim=True).clamp(min=1e-30)
        ours, theirs = (
            forward(tokens.clone(), topk_ids, topk_weights.clone()) for forward in (self._ours, self._theirs)
        )
        return self._are_close(ours / sizes, theirs / sizes)

    def _are_close(self, ours: Tensor, theirs: Tensor) -> bool:
        """Compare row by row, so that one wrong token shows."""
        return bool((ours - theirs).norm(dim=1).max() <= self._tolerance * theirs.norm(dim=1).mean())


class Formula(NamedTuple):
    """How a module's experts compute, in the engine's terms."""

    is_transposed: bool  # weights are [experts, in, out]
    activation: str  # an attribute of the module, or one of _ACTIVATIONS
    gate_half: int | None  # the half of the first projection that is activated; None for all of it
    routing: Routing = Routing()

    def projection(self, weight: Weights, bias: Tensor | None) -> Projection:
        """Turn one of the module's weights, and its bias, into a projection with a weight [experts, out, in]."""
        return Projection(weight.mT if self.is_transposed else weight, bias)

    def activation_of(self, module: nn.Module) -> Activation:
        """Return the function between the two projections: the fused SwiGLU if it is that, or else the module's."""
        drop_hub_kernels(module)
        activate = _ACTIVATIONS.get(self.activation) or getattr(module, self.activation)
        half = self.gate_half
        if half == 0 and _is_silu(activate):
            return swiglu
        # Copies, since the module's own function may work in place.
        if half is None:
            return on_any_device(lambda gate_up: activate(gate_up.clone()))
        return on_any_device(
            lambda gate_up: activate(gate_up.chunk(2, -1)[half].clone()) * gate_up.chunk(2, -1)[1 - half]
        )


def _is_silu(activate: nn.Module) -> bool:
    """Whether this is a plain SiLU. It goes by the class, since a clamp may lie beyond any values that are tried."""
    known = (nn.SiLU, getattr(sys.modules.get("transformers.activations"), "SiLUActivation", None))
    is_stock = type(activate) in known and "forward" not in vars(activate)
    return is_stock and not (activate._forward_hooks or activate._forward_pre_hooks)


def _has_own_gate(module: nn.Module) -> bool:
    default = marker(sys.modules.get("transformers.integrations.moe"), "_default_apply_gate")
    gate = marker(module, "_apply_gate", default)
    return getattr(gate, "__func__", gate) is not default and getattr(module, "has_gate", True)


def up_name(module: nn.Module) -> str | None:
    """Return the name of the first projection, or None if the module holds no grouped experts."""
    stacks = {name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3}
    return next((name for name in ("gate_up_proj", "up_proj") if {name, DOWN} <= stacks), None)


def run_with_post_norm(
    module: Any, num_experts: int, run: RoutedForward, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """Compute the module's result [tokens, hidden] with `run`, adding the norm after each expert if it has one."""
    if not getattr(module, "has_post_expert_norm", False):
        return run(tokens, topk_ids, topk_weights)
    # The norm comes before the weighting and belongs to the dense part, so each choice is run as a token of its own.
    single = topk_ids.reshape(-1, 1)
    outputs = run(
        tokens.repeat_interleave(topk_ids.shape[1], dim=0), single, torch.ones_like(topk_weights).reshape(-1, 1)
    )
    normed = module._apply_post_expert_norm(outputs, single.flatten().clamp(max=num_experts - 1))
    return (normed.view(*topk_ids.shape, tokens.shape[1]) * topk_weights.unsqueeze(-1)).sum(1).to(tokens.dtype)


def infer_formula(name: str, module: nn.Module, up: str) -> Formula:
    """Find the formula that gives what the module's forward pass gives, on the CPU or, if it needs one, on a GPU."""
    forward = _definition(module)
    if _is_ligers(forward):  # SwiGLU by its definition. To run it would compile and tune Triton kernels.
        return Formula(False, "silu", 0)
    drop_hub_kernels(module)
    was_training, attributes = module.training, dict(vars(module))
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.autocast("cpu", enabled=False),
    ):
        try:
            module.train()  # so that dropout shows
            formula = _matching_formula(name, module, up, forward)
        finally:
            module.train(was_training)
    if changed := [key for key, value in vars(module).items() if key not in attributes or attributes[key] is not value]:
        raise ValueError(
            f"The forward pass of `{name}` sets `self.{changed[0]}`, and the expert engine replaces that forward pass. "
            "Compute the value outside the experts."
        )
    return formula


def _definition(module: nn.Module) -> Callable[..., Tensor]:
    """Return the module's forward pass, without what libraries add to it for a GPU's sake."""
    forward = vars(module)["_old_forward"] if marker(module, "_hf_hook") else module.forward  # under offloading
    own = type(module).forward
    if forward == MethodType(own, module) or _is_ligers(forward):
        return MethodType(inspect.unwrap(own), module)  # Transformers wraps it to pick a kernel
    return forward


def _is_ligers(forward: RoutedForward) -> bool:
    function = getattr(forward, "__func__", None)
    is_from_liger = function is not None and str(function.__module__).startswith("liger_kernel.")
    return is_from_liger and forward.__qualname__ == "LigerExperts.forward"


def _matching_formula(name: str, module: Any, up: str, forward: RoutedForward) -> Formula:
    # Random weights: the real ones may be zeros, not loaded on this rank, or too coarse to compare.
    randomized = {
        Slot(part, key): _random_like(parameter)
        for part in module.modules()
        for key, parameter in part.named_parameters(recurse=False)
    }
    with substituted(randomized):
        errors, failure = _errors(module, up, forward)
        if errors and errors[best := min(errors, key=errors.__getitem__)] <= _TOLERANCE:
            return _with_routing(name, module, up, forward, best)
    if not errors and (device := gpu_device()) is not None:
        # Two experts, since a kernel may need them whole and side by side.
        few = {slot: value[:2].contiguous() if slot.module is module else value for slot, value in randomized.items()}
        with substituted(few):
            errors, failure = _errors(module, up, functools.partial(_call_on, device, few, forward))
        if errors and errors[best := min(errors, key=errors.__getitem__)] <= _GPU_TOLERANCE:
            return best  # with no probe of its routing: on a GPU, an index out of range can end the process
    raise ValueError(
        f"`{name}` ({type(module).__name__}) does not compute what the expert engine would. Its forward must take "
        f"(hidden_states, top_k_index, top_k_weights) and return, for each token, the weighted sum of "
        f"{DOWN}(activation({up}(token))). Put an unusual activation in a method `_apply_gate({up}_output)`, or "
        "write the experts as an `nn.ModuleList` of MLPs."
    ) from failure


def _with_routing(name: str, module: Any, up: str, forward: RoutedForward, formula: Formula) -> Formula:
    """Refuse a module that is a plain weighted sum only for some routing, and note the spare indices that it skips."""
    ours, hidden = _on_engine(module, up, formula)
    probe = _RoutingProbe(ours, forward, len(module.down_proj), hidden, _TOLERANCE)

    def agrees_in_evaluation() -> bool:
        module.eval()
        return probe.agrees_on_all_weights()

    checks = {"very small or large routing weights": probe.agrees_on_all_weights}
    if not str(getattr(forward, "__module__", "")).startswith("transformers."):  # these take long for a large model
        checks |= {
            "some of its experts": probe.agrees_on_every_expert,
            "gradients": probe.agrees_on_gradients,
            "evaluation": agrees_in_evaluation,
        }
    with torch.device("cpu"):
        if case := next((case for case, agrees in checks.items() if not agrees()), None):
            raise ValueError(
                f"`{name}` ({type(module).__name__}) does not compute what the expert engine would, for {case}. Its "
                "forward must be a plain weighted sum of like experts. Apply cut-offs, `detach` and special experts "
                "outside it, or write the experts as an `nn.ModuleList` of MLPs."
            )
        return formula._replace(routing=probe.routing())


def _on_engine(module: Any, up: str, formula: Formula) -> tuple[Callable[..., Tensor], int]:
    """Return the engine's forward pass by this formula, and the width of the tokens that it takes."""
    first, second = (
        formula.projection(getattr(module, key), getattr(module, f"{key}_bias", None)) for key in (up, DOWN)
    )
    run = functools.partial(run_experts, up=first, activation=formula.activation_of(module), down=second)
    return functools.partial(run_with_post_norm, module, len(module.down_proj), run), first.weight.shape[2]


def _call_on(device: torch.device, weights: dict[Slot, Tensor], forward: RoutedForward, *args: Tensor) -> Tensor:
    with (
        torch.device(device),
        torch.autocast(device.type, enabled=False),
        substituted({slot: value.to(device) for slot, value in weights.items()}),
    ):
        return forward(*(tensor.to(device) for tensor in args)).cpu()


def _errors(module: Any, up: str, forward: RoutedForward) -> tuple[dict[Formula, float], Exception | None]:
    """Try formulas until one matches. Returns the relative error of each that ran, and the last exception."""
    num_experts = len(module.down_proj)
    generator = torch.Generator().manual_seed(0)
    errors: dict[Formula, float] = {}
    failure = None
    with torch.device("cpu"):
        # Many tokens for two experts show a capacity limit. Transformers' interface, which sets `has_gate`, has none.
        sizes = torch.tensor(_TOKEN_SIZES * (1 if hasattr(module, "has_gate") else 64), dtype=torch.float32)
        topk_ids = torch.tensor([[0, num_experts - 1], [num_experts - 1, 0]] * (len(sizes) // 2))[:, :num_experts]
        topk_weights = torch.rand(topk_ids.shape, generator=generator, dtype=torch.float32) + 0.5
        for formula in _candidates(module, up):
            try:
                ours, hidden = _on_engine(module, up, formula)
                tokens = torch.randn(len(sizes), hidden, generator=generator, dtype=torch.float32)
                tokens *= sizes[:, None] / hidden**0.5
                errors[formula] = _relative_error(
                    ours(tokens, topk_ids, topk_weights), forward(tokens, topk_ids, topk_weights)
                )
            except Exception as error:  # a wrong guess fails in whatever way the module's own code does
                failure = error
            if errors.get(formula, math.inf) <= _TOLERANCE:
                break
    return errors, failure


def _relative_error(ours: Tensor, theirs: Tensor) -> float:
    """Return the largest relative error among the `_TOKEN_SIZES`."""
    if ours.shape != theirs.shape:
        return math.inf
    errors, sizes = (rows.unflatten(0, (-1, len(_TOKEN_SIZES))).norm(dim=(0, 2)) for rows in (ours - theirs, theirs))
    return float((errors / sizes.clamp(min=1e-30)).nan_to_num(math.inf).max())


def _candidates(module: nn.Module, up: str) -> Iterator[Formula]:
    declared = bool(getattr(module, "is_transposed", False))
    for is_transposed in (declared, not declared):
        if _has_own_gate(module):
            yield Formula(is_transposed, "_apply_gate", None)
        for activation in ["act_fn"] if hasattr(module, "act_fn") else _ACTIVATIONS:
            for gate_half in (0, 1) if up == "gate_up_proj" else (None,):
                yield Formula(is_transposed, activation, gate_half)


def _random_like(parameter: Tensor) -> Tensor:
    """Make random fp32 values of this shape. Experts overlap in memory, so any layer costs about one expert."""
    shift, one_expert = 16, torch.empty(parameter.shape[1:], device="meta")
    size = one_expert.numel() + shift * len(parameter)
    values = torch.randn(size, generator=torch.Generator().manual_seed(size), dtype=torch.float32, device="cpu")
    return values.as_strided(parameter.shape, (shift, *one_expert.stride()))
