"""What the experts' autograd functions need under gradient checkpointing, which replays a forward pass.

A replay may route a token differently, since a GPU can round a near tie the other way. Checkpointing then hands the
first pass's graph the replay's tensors, and refuses them if their shapes differ. So `save_routed` saves all that
depends on routing as one bundle, attached to a tensor of fixed shape. The backward pass is then wholly that of the
replay, as the router's own is.

`ActivationCache` spares the replay from running the experts again.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor

from accelerate_kt.quantization.base import QuantizedTensor, Weights
from accelerate_kt.utils.record import record_of, update_record
from accelerate_kt.utils.write_tracking import read_address

_WAITING = 8  # cached passes under reentrant checkpointing, which has no graph yet that could own them
_numbers = itertools.count()


class Context(Protocol):
    """An autograd function's `ctx`, on which any attribute may be set."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


Compute = Callable[[], list[Tensor]]  # gives the result, then the activations that the backward pass needs
Lookup = Callable[[Context, Sequence[Tensor], Compute], list[Tensor]]  # gives what `Compute` would for these inputs


def save_weights(ctx: Context, *values: Weights | None) -> None:
    """Do what `ctx.save_for_backward` does, for quantized tensors too."""
    ctx.quantized = {index: value for index, value in enumerate(values) if isinstance(value, QuantizedTensor)}
    ctx.save_for_backward(*(None if isinstance(value, QuantizedTensor) else value for value in values))


def saved_weights(ctx: Context) -> list[Any]:
    """Return what `save_weights` was given."""
    return [ctx.quantized.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors)]


def save_routed(
    ctx: Context, stacks: Sequence[Weights | None], topk_ids: Tensor, routed: Sequence[Tensor], plan: object
) -> None:
    """Save the weights in `stacks`, and the `routed` tensors and the `plan`, which both follow from `topk_ids`."""
    ctx.stack_count = len(stacks)
    if _is_checkpointing():
        carrier = torch.empty(1, device="cpu")
        # On the storage, which is all that checkpointing keeps of a tensor.
        update_record(carrier.untyped_storage(), routed=([tensor.detach() for tensor in routed], plan))
        ctx.topk_ids = None
        save_weights(ctx, *stacks, carrier)
    else:  # one by one, so that hooks can offload them
        ctx.topk_ids, ctx.plan = topk_ids.clone(), plan
        save_weights(ctx, *stacks, ctx.topk_ids, *routed)


def saved_routed(ctx: Context) -> tuple[list[Any], list[Tensor], Any]:
    """Return the `stacks`, `routed` and `plan` that the latest run of this forward pass gave to `save_routed`."""
    values = saved_weights(ctx)
    stacks, (first, *routed) = values[: ctx.stack_count], values[ctx.stack_count :]
    if ctx.topk_ids is None:
        routed, plan = record_of(first.untyped_storage())["routed"]
        return stacks, routed, plan
    if not torch.equal(first, ctx.topk_ids):
        raise RuntimeError(
            "A forward pass was recomputed for its backward pass, and routed its tokens differently. The expert "
            "engine can follow that only under `torch.utils.checkpoint`. Use that for gradient checkpointing."
        )
    return stacks, routed, ctx.plan


class ActivationCache:
    """Keeps one layer's results from checkpointed forward passes in host memory, until those are replayed.

    Several passes can wait for their backward pass, and a replay need not repeat its inputs. So a result is found by
    the values that it was computed from, and one that is not found is computed again.
    """

    def __init__(self) -> None:
        self._in_graphs: weakref.WeakSet[_CachedPass] = weakref.WeakSet()
        self._waiting: deque[_CachedPass] = deque(maxlen=_WAITING)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def lookup_for(self, factors: Sequence[Tensor], weights: Sequence[Weights]) -> Lookup:
        """Return the lookup for one pass. Call this outside the autograd function, where the grad mode is the caller's.

        Inputs and `factors` (biases and LoRA) are compared by value, and `weights` by address and version.
        """
        is_replay = torch._C._current_graph_task_id() != -1
        has_graph = torch.is_grad_enabled() and _saved_tensors_hooks() is not None  # which checkpointing sets
        # Only an autograd function's forward pass, such as reentrant checkpointing's, switches both modes off.
        is_reentrant = not (
            torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
        )

        def lookup(ctx: Context, inputs: Sequence[Tensor], compute: Compute) -> list[Tensor]:
            if not (is_replay or has_graph or is_reentrant):
                return compute()
            this = _CachedPass([*inputs, *factors], weights)
            if is_replay:
                return self._take(this) or compute()
            result, *others = compute()
            this.outputs = [result.to("cpu", copy=True), *others]
            if is_reentrant:
                self._waiting.append(this)
            else:
                ctx.cached_pass = this
                self._in_graphs.add(this)
            return [result, *(tensor.detach() for tensor in others)]

        return lookup

    def _take(self, wanted: "_CachedPass") -> list[Tensor] | None:
        # The newest, since a write through `.data` leaves a weight's version as it was.
        passes = sorted((*self._waiting, *self._in_graphs), key=lambda each: -each.number)
        found = next((each for each in passes if each.has_inputs_of(wanted)), None)
        if found is None:
            return None
        if found in self._waiting:  # one in a graph is freed by its own backward pass
            self._waiting.remove(found)
        return [found.outputs[0].clone(), *(tensor.detach() for tensor in found.outputs[1:])]


class _CachedPass:
    def __init__(self, inputs: Sequence[Tensor], weights: Sequence[Weights]) -> None:
        self.inputs = [tensor.detach().to("cpu", copy=True) for tensor in inputs]
        self.weights = [
            (read_address(w), w._version) if isinstance(w, Tensor) else read_address(w.values) for w in weights
        ]
        self.outputs: list[Tensor] = []
        self.number = next(_numbers)

    def has_inputs_of(self, other: "_CachedPass") -> bool:
        is_alike = self.weights == other.weights and [t.dtype for t in self.inputs] == [t.dtype for t in other.inputs]
        return is_alike and all(map(torch.equal, self.inputs, other.inputs))


def _saved_tensors_hooks() -> tuple[Callable[..., object], Callable[..., object]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _is_checkpointing() -> bool:
    hooks = _saved_tensors_hooks()
    return hooks is not None and getattr(hooks[1], "__module__", None) == torch.utils.checkpoint.__name__
