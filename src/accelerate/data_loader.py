import inspect
from collections.abc import Callable
from typing import Any

from accelerate import data_loader

from accelerate_kt.checkpoint import dataloader as data_order
from accelerate_kt.patching.patch import Patch, around

WHY_ORDER = "A resumed epoch is shuffled in another order, and its start shifts dropout's random numbers."


@around(
    data_loader,
    "prepare_data_loader",
    why="Dispatching, the default for an iterable dataset, gives the ranks of one sequence different batches.",
    until="Upstream's dispatcher knows the `cp` dimension.",
)
def prepare_data_loader(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if "cp" not in (getattr(given.get("torch_device_mesh"), "mesh_dim_names", None) or ()):
        return original(*args, **kwargs)
    if given.get("dispatch_batches"):
        raise ValueError("`dispatch_batches` would give context parallel ranks different batches. Set it to False.")
    return original(**given | {"dispatch_batches": False})


def _remembering_order(loader_class: type) -> Patch:
    @around(loader_class, "__iter__", why=WHY_ORDER, until="Never.")
    def patch(original: Callable[..., Any], self: Any) -> Any:
        return data_order.remembering(self, original(self)) if data_order.is_kept() else original(self)

    return patch


iterate_shard = _remembering_order(data_loader.DataLoaderShard)
iterate_dispatcher = _remembering_order(data_loader.DataLoaderDispatcher)


@around(data_loader, "skip_first_batches", why=WHY_ORDER, until="Never.")
def skip_first_batches(original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    shorter = original(dataloader, num_batches)
    if data_order.is_kept():
        data_order.link(shorter, dataloader, skips=num_batches > 0)
    return shorter
