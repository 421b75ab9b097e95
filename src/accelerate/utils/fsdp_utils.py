import functools
import inspect
from collections.abc import Callable
from typing import Any

from accelerate.utils import fsdp_utils
from torch import nn

from accelerate_kt.experts.registry import has_split_experts
from accelerate_kt.fsdp2.backports import loses_adapter_shards, older_release_fixes
from accelerate_kt.fsdp2.cpu import cpu_mesh
from accelerate_kt.fsdp2.same_start import broadcast_weights
from accelerate_kt.patching.patch import Patch, around


@around(
    fsdp_utils,
    "fsdp2_prepare_model",
    why="Ranks must start from the same weights, and on CPU they need a CPU mesh.",
    until="Upstream does both, and 1.15 is no longer supported.",
)
def fsdp2_prepare_model(original: Callable[..., nn.Module], accelerator: Any, model: nn.Module) -> nn.Module:
    broadcast_weights(accelerator, model)
    with cpu_mesh(accelerator), older_release_fixes(accelerator, model):
        return original(accelerator, model)


def _with_split_experts(action: str, kind: str) -> Patch:
    @around(fsdp_utils, f"{action}_fsdp_{kind}", why="torch cannot store split experts by itself.", until="Never.")
    def patch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        adapter_only = kind == "model" and given.get("adapter_only", False)
        is_backport = adapter_only and loses_adapter_shards(given["fsdp_plugin"], given["model"])
        if not (is_backport or has_split_experts(given["model"])):
            return original(*args, **kwargs)
        from accelerate_kt.fsdp2 import state

        folder = given["output_dir" if action == "save" else "input_dir"]
        index, use_dcp = given.get(f"{kind}_index", 0), given.get("use_dcp", True)
        storage = state.storage_for(kind, given["fsdp_plugin"], folder, index, use_dcp)
        run = functools.partial(getattr(state, f"{action}_{kind}"), storage, given["model"])
        return run(adapter_only if kind == "model" else given["optimizer"])

    return patch


save_model = _with_split_experts("save", "model")
load_model = _with_split_experts("load", "model")
save_optimizer = _with_split_experts("save", "optimizer")
load_optimizer = _with_split_experts("load", "optimizer")
