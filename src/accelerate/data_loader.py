import inspect
from collections.abc import Callable
from typing import Any

from accelerate import data_loader

from accelerate_kt.patching.patch import around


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
