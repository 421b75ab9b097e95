"""Collectives on nested tensors, for the layouts, dtypes and shapes that upstream's get wrong."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from accelerate import utils
from accelerate.state import PartialState
from accelerate.utils import TORCH_DISTRIBUTED_OPERATION_TYPES, honor_type
from accelerate.utils.operations import DistributedOperationException


def gather(upstream: Callable[[list[Any]], list[torch.Tensor]], leaves: list[Any]) -> list[torch.Tensor]:
    """All-gather tensors without sending the empty ones, which Neuron refuses and upstream cannot reshape."""
    state = PartialState()
    if state.backend == "gloo":  # takes them
        return upstream(leaves)
    gathered = iter(upstream([leaf for leaf in leaves if not _is_empty(leaf)]))  # one call, so XLA runs one graph
    return [
        leaf.new_empty(state.num_processes * len(leaf), *leaf.shape[1:]) if _is_empty(leaf) else next(gathered)
        for leaf in leaves
    ]


def _is_empty(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.numel() == 0


def broadcast(upstream: Callable[[object, int], torch.Tensor], tensor: object, source: int) -> torch.Tensor:
    """Broadcast a tensor with any strides. Backends send raw memory, so a view travels as a contiguous copy."""
    if not isinstance(tensor, torch.Tensor) or (tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())):
        return upstream(tensor, source)
    received = upstream(tensor.detach().resolve_conj().resolve_neg().contiguous(), source)
    if PartialState().process_index == source:
        return tensor
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        return received  # an expanded tensor cannot hold distinct values
    with torch.inference_mode():  # the one mode that may write both to parameters and to inference tensors
        tensor.copy_(received)
    return tensor


def pad_to_longest(tensor: torch.Tensor, dim: int, value: float, pad_first: bool) -> torch.Tensor:
    """Pad `dim` to the greatest length that it has on any rank, and keep the dtype."""
    state = PartialState()
    if state.distributed_type == utils.DistributedType.NO:
        return tensor
    has_dim = -tensor.ndim <= dim < tensor.ndim
    # Every rank sends two numbers, whatever it holds: one shape to compile, and no rank is left waiting.
    own = torch.tensor([[tensor.ndim, tensor.shape[dim] if has_dim else 0]], device=state.device)
    ndims, lengths = utils.gather(own).cpu().T.tolist()
    if len(set(ndims)) > 1:
        raise DistributedOperationException(
            f"pad_across_processes: the ranks' tensors have {ndims} dimensions. Give them the same number; "
            "a rank with no rows can pass, say, `torch.empty(0, width)`."
        )
    if len(set(lengths)) == 1:
        return tensor
    if not (tensor.is_floating_point() or tensor.is_complex() or float(value).is_integer()):
        raise ValueError(f"pad_across_processes: {tensor.dtype} cannot hold pad_index={value}. Pass a whole number.")
    if tensor.shape[dim] == max(lengths):
        return tensor
    shape = list(tensor.shape)
    shape[dim] = max(lengths) - tensor.shape[dim]
    padding = (tensor.new_zeros(shape) + value).to(tensor.dtype)  # unlike `new_full`, takes -100 for any type
    return torch.cat([padding, tensor] if pad_first else [tensor, padding], dim)


def gather_for_metrics(upstream: Callable[[Any, bool], Any], data: Any, as_objects: bool) -> Any:
    """Gather a dictionary entry by entry, each as tensors or as objects, and anything else as upstream does."""
    if PartialState().distributed_type not in TORCH_DISTRIBUTED_OPERATION_TYPES:
        return upstream(data, as_objects)
    if isinstance(data, Mapping):  # gathered whole as an object, a dictionary would yield only its keys
        return _map_values(lambda value: gather_for_metrics(upstream, _as_samples(value), as_objects), data)
    # An empty list would pass for "all tensors", and this rank would skip the call in which the others wait.
    return upstream(data, as_objects or (isinstance(data, list) and not data))


def _as_samples(value: object) -> object:
    """Wrap a lone number or string in a list, so that it gives one entry for each rank as a scalar tensor does."""
    return [value] if isinstance(value, str | bytes) or not isinstance(value, Iterable) else value


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    """Map the leaves of nested lists, tuples and dictionaries, in an order that is the same on every rank."""
    if isinstance(data, list | tuple):
        return honor_type(data, (map_leaves(function, item) for item in data))
    if isinstance(data, Mapping):
        return _map_values(lambda value: map_leaves(function, value), data)
    return function(data)


def map_leaves_at_once(function: Callable[[list[Any]], list[Any]], data: Any) -> Any:
    """Like `map_leaves`, but call `function` once, with the list of all leaves."""
    leaves = []

    def collect(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(collect, data)
    results = iter(function(leaves))
    return map_leaves(lambda _: next(results), data)


def _map_values(function: Callable[[Any], Any], data: Mapping[Any, Any]) -> Any:
    """Map a dictionary's values in the order of its sorted keys, since ranks may have filled it in other orders."""
    keys = sorted(data) if all(isinstance(key, str) for key in data) else list(data)
    results = {key: function(data[key]) for key in keys}
    return type(data)({key: results[key] for key in data})  # type: ignore[call-arg]
