"""Chooses, for each part of what `gather_for_metrics` is given, whether it travels as tensors or as objects."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from accelerate.state import PartialState
from accelerate.utils import TORCH_DISTRIBUTED_OPERATION_TYPES

from accelerate_kt.collectives.nesting import map_values


def gather_for_metrics(upstream: Callable[[Any, bool], Any], data: Any, as_objects: bool) -> Any:
    if PartialState().distributed_type not in TORCH_DISTRIBUTED_OPERATION_TYPES:
        return upstream(data, as_objects)
    if isinstance(data, Mapping):  # gathered whole as an object, a dictionary would yield only its keys
        return map_values(lambda value: gather_for_metrics(upstream, _as_samples(value), as_objects), data)
    # An empty list would pass for "all tensors", and this rank would skip the call in which the others wait.
    return upstream(data, as_objects or (isinstance(data, list) and not data))


def _as_samples(value: Any) -> Any:
    """A lone number or text gives one entry per rank, as a scalar tensor does."""
    return [value] if isinstance(value, str | bytes) or not isinstance(value, Iterable) else value
