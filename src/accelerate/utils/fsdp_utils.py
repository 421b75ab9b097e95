"""Patches for sharding, saving and loading under FSDP. They import lazily, since parts of torch take a second."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import FullyShardedDataParallelPlugin, fsdp_utils
from torch import Tensor, nn

from accelerate_kt.bnb.state_dict import without_stray_scales
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.settings import find_ignored, read_ignored
from accelerate_kt.kt_kernel.rank_local import register_fsdp2_rank_local_parameters
from accelerate_kt.patching.patch import Original, Patch, around


@around(
    fsdp_utils,
    "fsdp2_prepare_model",
    why="Follows plans, trains ignored modules, leaves rank-local parameters alone, and starts all ranks from the same "
    "weights. On CPU they need a CPU mesh.",
    until="Never.",
)
def fsdp2_prepare_model(
    original: Original, accelerator: Accelerator, model: nn.Module, rank_local_parameter_names: Iterable[str] = ()
) -> nn.Module:
    from accelerate_kt.fsdp2.dense import shard_dense

    if any(Ranks().all_gather(rank_local_parameter_names != ())):
        register_fsdp2_rank_local_parameters(accelerator, model, rank_local_parameter_names)
    return shard_dense(original, accelerator, model)


@around(
    fsdp_utils,
    "fsdp2_load_full_state_dict",
    why="It overwrites rank-local parameters, and before 1.16 it fails on buffers and ignored modules.",
    until="Never.",
)
def fsdp2_load_full_state_dict(
    original: Original,
    accelerator: Accelerator,
    model: nn.Module,
    full_sd: dict[str, Tensor],
    cpu_offload: bool = False,
    rank_local_parameter_names: Iterable[str] = (),
) -> nn.Module:
    from accelerate_kt.checkpoint.state_dict import load_from_main

    return load_from_main(original, accelerator, model, full_sd, cpu_offload, rank_local_parameter_names)


@around(
    fsdp_utils,
    "get_parameters_from_modules",
    why="TRL passes it `ignored_modules`, which can now be a list of patterns.",
    until="Upstream takes such lists.",
)
def get_parameters_from_modules(
    original: Original, modules: object, model: nn.Module, device: torch.device
) -> set[nn.Parameter]:
    entries = read_ignored(modules)
    given = [entry for entry in entries if isinstance(entry, nn.Module)]
    return original(given + find_ignored([entry for entry in entries if entry not in given], model), model, device)


@around(
    fsdp_utils,
    "fsdp2_prepare_auto_wrap_policy",
    why="Activation checkpointing asks it for the layers, which a plan can decide.",
    until="Upstream follows FSDP plans.",
)
def fsdp2_prepare_auto_wrap_policy(
    original: Original, fsdp2_plugin: FullyShardedDataParallelPlugin, model: nn.Module
) -> Callable[[nn.Module], bool] | None:
    from accelerate_kt.fsdp2.activation_checkpointing import layer_policy

    return layer_policy(fsdp2_plugin, model) or original(fsdp2_plugin, model)


@around(
    fsdp_utils,
    "fsdp2_apply_ac",
    why="It recomputes with other dropout masks, and crashes when nothing names the layers.",
    until="Upstream replays the random state.",
)
def fsdp2_apply_ac(original: Original, accelerator: Accelerator, model: nn.Module) -> nn.Module:
    from accelerate_kt.fsdp2.activation_checkpointing import apply_checkpointing

    return apply_checkpointing(original, accelerator, model)


@around(
    fsdp_utils,
    "_get_model_state_dict",
    why="An adapter's checkpoint would hold the scales of 4-bit weights, without their bytes.",
    until="torch leaves them out with the frozen weight.",
)
def get_model_state_dict(original: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return without_stray_scales(original(*args, **kwargs))


def _why(action: str, reason: str) -> str:
    return f"{reason} It runs whatever code a sharded checkpoint holds." if action == "load" else reason


def _model_patch(action: str) -> Patch:
    why = "torch cannot store split experts or rank-local parameters, and downstream packages select what is stored."

    @around(fsdp_utils, f"{action}_fsdp_model", why=_why(action, why), until="Never.")
    def patch(original: Original, *args: Any, excluded_parameter_names: Iterable[str] = (), **kwargs: Any) -> object:
        from accelerate_kt.checkpoint import fsdp

        if len(args) == 7 and isinstance(args[6], Iterable):  # the earlier fork had the names where `use_dcp` is now
            excluded_parameter_names, args = args[6], args[:6]
        call = fsdp.Call.of(original, args, kwargs, excluded_parameter_names=excluded_parameter_names)
        return (fsdp.load_model if action == "load" else fsdp.save_model)(call)

    return patch


def _optimizer_patch(action: str) -> Patch:
    why = "torch cannot store split experts by itself."

    @around(fsdp_utils, f"{action}_fsdp_optimizer", why=_why(action, why), until="Never.")
    def patch(original: Original, *args: Any, **kwargs: Any) -> object:
        from accelerate_kt.checkpoint import fsdp

        call = fsdp.Call.of(original, args, kwargs)
        return (fsdp.load_optimizer if action == "load" else fsdp.save_optimizer)(call)

    return patch


save_model = _model_patch("save")
load_model = _model_patch("load")
save_optimizer = _optimizer_patch("save")
load_optimizer = _optimizer_patch("load")


@around(
    fsdp_utils,
    "merge_fsdp_weights",
    why="It runs whatever code a sharded checkpoint holds, and opens whatever file its `.metadata` names.",
    until="torch reads sharded checkpoints without running code or leaving their folder.",
)
def merge_fsdp_weights(original: Original, *args: Any, **kwargs: Any) -> None:
    from accelerate_kt.checkpoint.storage import reading_safely

    with reading_safely(ranks=None):  # only the main process reads
        original(*args, **kwargs)
