"""Walks nested lists, tuples and dictionaries in an order that is the same on every rank."""

from collections.abc import Callable, Mapping
from typing import Any

from accelerate.utils import honor_type


def map_values(function: Callable[[Any], Any], data: Mapping[Any, Any]) -> Any:
    """Visits names in sorted order, or ranks that filled a dictionary in different orders would mix its entries."""
    keys = sorted(data) if all(isinstance(key, str) for key in data) else list(data)
    results = {key: function(data[key]) for key in keys}
    return type(data)({key: results[key] for key in data})  # type: ignore[call-arg]


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, list | tuple):
        return honor_type(data, (map_leaves(function, item) for item in data))
    if isinstance(data, Mapping):
        return map_values(lambda value: map_leaves(function, value), data)
    return function(data)


def map_leaves_at_once(function: Callable[[list[Any]], list[Any]], data: Any) -> Any:
    leaves = []

    def collect(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(collect, data)
    results = iter(function(leaves))
    return map_leaves(lambda _: next(results), data)
