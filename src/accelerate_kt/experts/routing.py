"""Finding the routing for which a module's own forward pass and the engine agree, and refusing any other."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]  # of tokens [n, width], choices [n, top_k] and weights [n, top_k]
# For cut-offs, absolute or relative to a token's largest weight, and for clamps.
_WEIGHTS = ((1e-9, 2e-9), (1e-4, 3e-4), (0.02, 0.01), (0.9, 0.002), (0.03, 0.7), (0.0, 0.4), (30.0, 100.0))


class Routing(NamedTuple):
    """What a module accepts besides its experts' indices. To the engine, any other index adds nothing."""

    below: float = 0  # how many indices below 0 add nothing in the module too
    above: float = 1  # and how many after its last expert. Transformers marks an unused choice with the first.
    takes_negative_weights: bool = True

    def objection(self, layer: str, experts: int, choices: Tensor, weights: Tensor) -> str | None:
        """Why the engine would get this batch wrong, if it would. `choices` is on the host."""
        lowest, highest = map(int, choices.aminmax()) if choices.numel() else (0, 0)
        if lowest < -self.below or highest >= experts + self.above:
            is_outside = (choices < -self.below) | (choices >= experts + self.above)
            if len(used := choices[is_outside & (weights.detach().cpu() != 0)]):
                return (
                    f"`{layer}` has {experts} experts, but a token was routed to index {int(used[0])}, which its own "
                    "forward pass does not simply skip. Mend the router, or compute such an expert (an identity, say) "
                    "outside this module and pass 0 as its weight."
                )
        if not self.takes_negative_weights and (weights < 0).any():
            return (
                f"`{layer}` got a negative routing weight, which its own forward pass treats in a way that the expert "
                "engine does not. Change such weights before you pass them to this module."
            )
        return None


class Probe:
    """Compares the two forward passes on small random batches. Use it under `torch.device("cpu")`."""

    def __init__(self, ours: Forward, theirs: Forward, experts: int, width: int, tolerance: float) -> None:
        self._ours, self._theirs = ours, theirs
        self._experts, self._width, self._tolerance = experts, width, tolerance
        self._generator = torch.Generator().manual_seed(1)

    def agrees_on_all_weights(self) -> bool:
        weights = torch.tensor(_WEIGHTS, dtype=torch.float32)[:, : self._experts]
        choices = torch.tensor([0, self._experts - 1])[: self._experts].repeat(len(weights), 1)
        return self._agrees(choices, weights)

    def agrees_on_every_expert(self) -> bool:
        return all(self._agrees(choices) for choices in self._pairs(self._experts).split(32))

    def agrees_on_gradients(self) -> bool:
        """Of the tokens and of the routing weights. Values alone do not show a `detach`."""
        with torch.enable_grad():
            tokens, choices, weights = self._batch(self._pairs(4))
            inputs, grads = [tokens.requires_grad_(), weights.requires_grad_()], []
            for forward in (self._ours, self._theirs):
                if not (outputs := forward(tokens.clone(), choices, weights.clone())).requires_grad:
                    return False
                try:
                    grads.append(torch.autograd.grad(outputs, inputs, tokens.detach(), materialize_grads=True))
                except RuntimeError:  # its own cannot train, so there is nothing to differ from
                    return True
        return all(self._are_close(*pair) for pair in zip(*grads, strict=True))

    def routing(self) -> Routing:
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

    def _runs_and_agrees(self, choices: Tensor, sign: int = 1) -> bool:
        try:
            return self._agrees(choices, sign * self._batch(choices)[2])
        except Exception:  # the module's own refusal
            return False

    def _pairs(self, count: int) -> Tensor:
        first = torch.arange(count) % self._experts
        return torch.stack([first, (first + 1) % self._experts], 1)[:, : self._experts]

    def _batch(self, choices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = torch.randn(len(choices), self._width, generator=self._generator, dtype=torch.float32)
        weights = torch.rand(choices.shape, generator=self._generator, dtype=torch.float32) + 0.5
        return tokens * 2 / self._width**0.5, choices, weights

    def _agrees(self, choices: Tensor, weights: Tensor | None = None) -> bool:
        tokens, _, usual = self._batch(choices)
        weights = usual if weights is None else weights
        sizes = weights.abs().amax(1, keepdim=True).clamp(min=1e-30)
        ours, theirs = (forward(tokens.clone(), choices, weights.clone()) for forward in (self._ours, self._theirs))
        return self._are_close(ours / sizes, theirs / sizes)

    def _are_close(self, ours: Tensor, theirs: Tensor) -> bool:
        """Row by row, so that one wrong token shows."""
        return bool((ours - theirs).norm(dim=1).max() <= self._tolerance * theirs.norm(dim=1).mean())
