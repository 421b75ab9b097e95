"""FSDP2 without an accelerator. torch shards over gloo as it is; only Accelerate's view of the job needs to change."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, parse_flag_from_env

from accelerate_kt.config.choice import plugin_in_force

_OLD_GLOO = f"torch {torch.__version__} cannot average gradients over gloo. FSDP2 on CPU needs torch 2.9 or newer."


def lacks_accelerator() -> bool:
    """Return whether the machine has no device that FSDP2 can shard over."""
    return PartialState.default_device.fget(None).type in ("cpu", "mps")


def must_run_on_cpu(fsdp_plugin: FullyShardedDataParallelPlugin | None = None, cpu: bool = False) -> bool:
    """Return whether this process is one rank of an FSDP2 or KT job whose ranks can communicate only over gloo."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return False
    if fsdp_plugin is not None:
        wants_fsdp2 = fsdp_plugin.fsdp_version == 2
    else:
        wants_fsdp2 = parse_flag_from_env("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION") == "2"
        splits_context = int(os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "1")) > 1
        wants_fsdp2 |= splits_context and parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG")
    if not (wants_fsdp2 or plugin_in_force()):
        return False
    return cpu or parse_flag_from_env("ACCELERATE_USE_CPU") or lacks_accelerator()


def promote_to_fsdp2(state: AcceleratorState, fsdp_plugin: FullyShardedDataParallelPlugin) -> None:
    """Switch a job on several CPU ranks to FSDP2. Upstream drops the plugin there, and runs DDP."""
    is_on_gloo = state.device.type == "cpu" and state.distributed_type in ("MULTI_CPU", "FSDP")
    if not is_on_gloo or getattr(state, "fsdp_plugin", None) is not None:
        return
    if fsdp_plugin.fsdp_version != 2:
        warnings.warn("FSDP1 cannot run on CPU, so this job uses DDP. Set `fsdp_version` to 2 to shard.", stacklevel=2)
        return
    _require_averaging()
    if state.mixed_precision != "no":
        fsdp_plugin.set_mixed_precision(state.mixed_precision)
    if getattr(fsdp_plugin.cpu_offload, "pin_memory", False):  # only an accelerator's driver can pin
        fsdp_plugin.cpu_offload = dataclasses.replace(fsdp_plugin.cpu_offload, pin_memory=False)
    state.fsdp_plugin = fsdp_plugin
    # Both, because every later AcceleratorState() copies PartialState over itself.
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP


def _require_averaging() -> None:
    """Refuse a gloo that cannot average. In torch 2.7 it returns the sum, so every gradient would be too large."""
    mean = torch.empty(1, device="cpu")
    ones = torch.ones(dist.get_world_size(), device="cpu")
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # renamed in newer releases
            dist.reduce_scatter_tensor(mean, ones, dist.ReduceOp.AVG)
    except RuntimeError as error:
        raise RuntimeError(_OLD_GLOO) from error
    if not torch.allclose(mean, ones[:1]):
        raise RuntimeError(_OLD_GLOO)


def require_one_job(state: AcceleratorState) -> None:
    """Refuse to go on as unrelated jobs, each of which would train alone and overwrite the others' output."""
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if state.distributed_type == DistributedType.NO and processes > 1:
        raise ValueError(
            f"{processes} processes were started for FSDP2 or KT, but this one was set up to run alone. Start the job "
            "with `accelerate launch --use_kt` or `accelerate launch --use_fsdp --fsdp_version 2`."
        )


@contextmanager
def cpu_mesh(accelerator: Accelerator) -> Iterator[None]:
    """Give upstream a CPU mesh inside the block. torch's default is on the machine's accelerator, even with `--cpu`."""
    state = accelerator.state
    if accelerator.device.type != "cpu" or state.device_mesh is not None:
        yield
        return
    given = state.parallelism_config
    state.parallelism_config = ParallelismConfig(dp_shard_size=state.num_processes)
    state.device_mesh = dist.device_mesh.init_device_mesh(
        "cpu", (state.num_processes,), mesh_dim_names=tuple(state.parallelism_config.fsdp_dim_names)
    )
    try:
        yield
    finally:
        state.parallelism_config, state.device_mesh = given, None
