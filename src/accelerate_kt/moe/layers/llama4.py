"""Llama 4's experts, whose router scales a token before its expert sees it, and not the expert's output."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from accelerate_kt.moe.layers.grouped import GroupedExperts
from accelerate_kt.moe.layers.probe import Formula, RoutedForward
from accelerate_kt.moe.ops.autograd import run_experts
from accelerate_kt.patches.instances import LLAMA4_FORWARD
from accelerate_kt.patching.checks import marker

_FORMULA = Formula(is_transposed=True, activation="act_fn", gate_half=0)
_MODULE = "transformers.models.llama4.modeling_llama4"


def llama4_block(model: nn.Module, experts: nn.Module) -> nn.Module | None:
    """Return the MoE block around these experts, if they and the block run Transformers' code for Llama 4."""
    if not _runs(experts, "Llama4TextExperts"):
        return None
    return next(
        (block for block in model.modules() if _runs(block, "Llama4TextMoe") and experts in block.modules()), None
    )


def _runs(module: nn.Module, name: str) -> bool:
    return (type(module).forward.__module__, type(module).forward.__qualname__) == (_MODULE, f"{name}.forward")


class Llama4Experts(GroupedExperts):
    """Gives the block a forward pass that calls its experts as other models do, each on its own tokens only."""

    def __init__(self, name: str, module: nn.Module, up: str, lora_wrappers: list[nn.Module], block: nn.Module) -> None:
        _require_same_results(next(kind for kind in type(block).__mro__ if kind.__module__ == _MODULE))
        self._block, self.rows_per_token = block, cast(int, block.top_k)
        super().__init__(name, module, up, lora_wrappers)

    def find_formula(self) -> Formula:
        if (forward := marker(self.module, "_old_forward", self.module.forward)) != type(self.module).forward.__get__(
            self.module
        ):
            raise ValueError(
                f"The forward pass of `{self.name}` was replaced by {forward!r}. The expert engine runs only "
                "Transformers' own code for Llama 4, so leave that in place."
            )
        return _FORMULA

    def interface(self) -> RoutedForward:
        return functools.partial(self._run, count=0)

    def watching_routing(self, watch: Callable[[Tensor], None]) -> AbstractContextManager[object]:
        block: Any = self._block  # whose own code, before `take_over`, gives its experts no indices
        return block.router.register_forward_hook(lambda _, args, output: watch(output[0].topk(block.top_k).indices))

    def take_over(self, lora_wrappers: list[nn.Module]) -> None:
        super().take_over(lora_wrappers)
        LLAMA4_FORWARD.install(self._block, functools.partial(_routed_forward, self._block))


def _routed_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Compute what the block does. It scales the other experts' tokens to 0, which they map to 0."""
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    scales, topk_ids = scores.topk(block.top_k)
    rows, ids = (tokens[:, None] * scales[..., None]).flatten(0, 1), topk_ids.reshape(-1, 1)
    routed = block.experts(rows, ids, rows.new_ones(ids.shape)).unflatten(0, topk_ids.shape).sum(1)
    shared = block.shared_expert(tokens)
    return (shared + routed).to(shared.dtype), logits


@functools.cache
def _require_same_results(block_class: type) -> None:
    """Compare Transformers' forward pass with ours on a tiny block. A real one would run all its experts."""
    config = SimpleNamespace(
        num_local_experts=4, num_experts_per_tok=2, hidden_size=8, intermediate_size=8, hidden_act="silu"
    )
    with (
        torch.device("cpu"),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        block, tokens = block_class(config).float(), torch.randn(2, 5, 8, dtype=torch.float32)
        for parameter in block.parameters():
            parameter.normal_()
        up, down = (_FORMULA.projection(stack, None) for stack in (block.experts.gate_up_proj, block.experts.down_proj))
        on_engine = functools.partial(run_experts, up=up, activation=_FORMULA.activation_of(block.experts), down=down)
        ours = _routed_forward(SimpleNamespace(**vars(block) | block._modules | {"experts": on_engine}), tokens)
        theirs = block(tokens)
    if not all(a.shape == b.shape and (a - b).norm() <= 1e-4 * b.norm() for a, b in zip(ours, theirs, strict=True)):
        raise ValueError(
            "Llama 4's MoE block computes something else in this release of Transformers than the expert engine would. "
            "Install the release that `accelerate-kt doctor` names as tested."
        )
