"""Keeping the experts' result from a checkpointed forward pass, for when that pass is replayed.

Several passes can wait for their backward pass, and a replay need not repeat its inputs. So a result is found by the
values that it was computed from, and one that is not found is computed again.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accelerate_kt.moe.ops.replay import saving_hooks
from accelerate_kt.quantization.base import Weights
from accelerate_kt.utils.write_tracking import read_address

_WAITING = 8  # passes under reentrant checkpointing, which has no graph yet that could own their results
_numbers = itertools.count()


class _Pass:
    def __init__(self, inputs: Sequence[Tensor], weights: Sequence[Weights]) -> None:
        self.inputs = [tensor.detach().to("cpu", copy=True) for tensor in inputs]
        self.weights = [
            (read_address(w), w._version) if isinstance(w, Tensor) else read_address(w.values) for w in weights
        ]
        self.outputs: list[Tensor] = []
        self.number = next(_numbers)

    def is_like(self, other: "_Pass") -> bool:
        is_alike = self.weights == other.weights and [t.dtype for t in self.inputs] == [t.dtype for t in other.inputs]
        return is_alike and all(map(torch.equal, self.inputs, other.inputs))


class ActivationCache:
    """For one layer."""

    def __init__(self) -> None:
        self._in_graphs: weakref.WeakSet[_Pass] = weakref.WeakSet()
        self._waiting: deque[_Pass] = deque(maxlen=_WAITING)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def recall_for(self, factors: Sequence[Tensor], weights: Sequence[Weights]) -> Callable[..., list[Tensor]]:
        """Call it outside the autograd function. Inside, `recall(ctx, inputs, compute)` gives what `compute` would.

        `inputs` and `factors` are compared by value, and `weights` by address and version.
        """
        is_replay = torch._C._current_graph_task_id() != -1
        has_graph = torch.is_grad_enabled() and saving_hooks() is not None  # which checkpointing sets
        # Only an autograd function's forward pass, such as reentrant checkpointing's, switches both modes off.
        is_reentrant = not (
            torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
        )

        def recall(ctx: Any, inputs: Sequence[Tensor], compute: Callable[..., list[Tensor]]) -> list[Tensor]:
            if not (is_replay or has_graph or is_reentrant):
                return compute()
            this = _Pass([*inputs, *factors], weights)
            if is_replay:
                return self._take(this) or compute()
            result, *others = compute()
            this.outputs = [result.to("cpu", copy=True), *others]
            if is_reentrant:
                self._waiting.append(this)
            else:
                ctx.retained = this
                self._in_graphs.add(this)
            return [result, *(tensor.detach() for tensor in others)]

        return recall

    def _take(self, wanted: _Pass) -> list[Tensor] | None:
        # The newest, since a write through `.data` leaves a weight's version as it was.
        passes = sorted((*self._waiting, *self._in_graphs), key=lambda each: -each.number)
        found = next((each for each in passes if each.is_like(wanted)), None)
        if found is None:
            return None
        if found in self._waiting:  # one in a graph goes with its own backward pass
            self._waiting.remove(found)
        return [found.outputs[0].clone(), *(tensor.detach() for tensor in found.outputs[1:])]
