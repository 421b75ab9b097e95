"""Patches that keep the order of the data across a resume, and among context parallel ranks."""

import inspect
from collections.abc import Iterator
from typing import Any

from accelerate import data_loader
from accelerate.data_loader import DataLoaderAdapter

from accelerate_kt.checkpoint import dataloader as data_order
from accelerate_kt.patching.patch import Original, Patch, around

WHY_ORDER = "A resumed epoch is shuffled in another order, and its start shifts dropout's random numbers."


@around(
    data_loader,
    "prepare_data_loader",
    why="Dispatching, the default for an iterable dataset, gives the ranks of one sequence different batches.",
    until="Upstream's dispatcher knows the `cp` dimension.",
)
def prepare_data_loader(original: Original, *args: Any, **kwargs: Any) -> DataLoaderAdapter:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if "cp" not in (getattr(given.get("torch_device_mesh"), "mesh_dim_names", None) or ()):
        return original(*args, **kwargs)
    if given.get("dispatch_batches"):
        raise ValueError("`dispatch_batches` would give context parallel ranks different batches. Set it to False.")
    return original(**given | {"dispatch_batches": False})


def _iteration_patch(loader_class: type) -> Patch:
    @around(loader_class, "__iter__", why=WHY_ORDER, until="Never.")
    def patch(original: Original, self: DataLoaderAdapter) -> Iterator[object]:
        return data_order.iterate(self, original(self)) if data_order.tracks_order() else original(self)

    return patch


iterate_shard = _iteration_patch(data_loader.DataLoaderShard)
iterate_dispatcher = _iteration_patch(data_loader.DataLoaderDispatcher)


@around(data_loader, "skip_first_batches", why=WHY_ORDER, until="Never.")
def skip_first_batches(original: Original, dataloader: DataLoaderAdapter, num_batches: int = 0) -> DataLoaderAdapter:
    shortened = original(dataloader, num_batches)
    if data_order.tracks_order():
        data_order.link_to_source(shortened, dataloader, skips=num_batches > 0)
    return shortened
