"""Patches to `PartialState` and `AcceleratorState`."""

import sys
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import ParallelismConfig
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, TorchDynamoPlugin

from accelerate_kt.config import choice
from accelerate_kt.config.plugin import KTransformersPlugin
from accelerate_kt.context_parallel.fsdp_settings import fsdp2_plugin
from accelerate_kt.distributed.deepspeed_cpu import with_gloo
from accelerate_kt.fsdp2.cpu import must_run_on_cpu, promote_to_fsdp2, require_one_job
from accelerate_kt.patches.torch.gloo import let_workers_finish_at_exit
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.patch import Original, activate, add, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.watchdog.rank import current_watchdog, start_watchdog
from accelerate_kt.watchdog.timeouts import without_timeout

UNTIL_CPU_FSDP2 = "Upstream runs FSDP2 on CPU."

# A class attribute, because an instance attribute would make the shared state look initialized.
kt_config_default = add(
    AcceleratorState, "kt_config", None, why="`state.kt_config` is None with KT off.", until="Never."
)


@around(
    PartialState,
    "__init__",
    why="With no accelerator, each rank of an FSDP2 or KT job would take itself for the only one. A KT job's ranks "
    "get FSDP2, and start their watchdog, here. A rank that ends right after a gloo collective can abort.",
    until=UNTIL_CPU_FSDP2,
)
def partial_state_init(original: Original, self: PartialState, cpu: bool = False, **kwargs: Any) -> None:
    had_group = _has_process_group()
    if not PartialState._shared_state:
        choice.start_offloading(cpu)
        choice.switch_fsdp2_on()
    original(self, (not PartialState._shared_state and _shards_over_gloo(None, cpu)) or cpu, **kwargs)
    if _has_process_group():
        let_workers_finish_at_exit()
    # This early, because memory most often runs out while loading. Only here are all ranks known to be making the call.
    if not had_group and _has_process_group() and choice.plugin_in_force():
        start_watchdog()


def _shards_over_gloo(fsdp_plugin: FullyShardedDataParallelPlugin | None, cpu: bool) -> bool:
    if is_on_cpu := must_run_on_cpu(fsdp_plugin, cpu):
        activate("torch.gloo")
    return is_on_cpu


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@around(
    PartialState,
    "_prepare_backend",
    why="With no accelerator, each rank of a DeepSpeed job would take itself for the only one. A KT job's only "
    "rank would run DDP under `torchrun`.",
    until="Never.",
)
def prepare_backend(original: Original, *args: Any, **kwargs: Any) -> Any:
    return choice.without_ddp(*with_gloo(*original(*args, **kwargs)))


@around(
    PartialState,
    "wait_for_everyone",
    why="Under FSDP and DeepSpeed upstream's barrier names a device, and on CPU there is none. In a KT job it "
    "must outlast a slow load or save.",
    until=UNTIL_CPU_FSDP2,
)
def wait_for_everyone(original: Original, self: PartialState) -> None:
    with without_timeout(self.device) if current_watchdog() and self.use_distributed else nullcontext():
        if self.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED) and self.device.type == "cpu":
            torch.distributed.barrier()
        else:
            original(self)


@around(
    AcceleratorState,
    "__init__",
    why="Carries the KT plugin, keeps an FSDP2 plugin on CPU, and makes one for KT or context parallelism.",
    until="Never.",
)
def accelerator_state_init(
    original: Original,
    self: AcceleratorState,
    mixed_precision: str | None = None,
    cpu: bool = False,
    dynamo_plugin: TorchDynamoPlugin | None = None,
    deepspeed_plugin: DeepSpeedPlugin | None = None,
    fsdp_plugin: FullyShardedDataParallelPlugin | None = None,
    *args: Any,
    kt_config: KTransformersPlugin | None = None,
    **kwargs: Any,
) -> None:
    if kt_config is not None:
        choice.choose_plugin(kt_config)
    # A script that ran in one plain process can go on after `end_training`, which destroys the group.
    if not PartialState._shared_state or (PartialState._shared_state.get("backend") and not _has_process_group()):
        choice.start_offloading(cpu)
    parallelism = kwargs.get("parallelism_config")
    splits_context = getattr(parallelism, "cp_enabled", False) and deepspeed_plugin is None
    if splits_context:
        fsdp_plugin = fsdp2_plugin(self._shared_state.get("fsdp_plugin") or fsdp_plugin)
    elif fsdp_plugin is None and kwargs.get("_from_accelerator") and choice.switch_fsdp2_on():
        fsdp_plugin = FullyShardedDataParallelPlugin()
    if fsdp_plugin is not None:
        cpu = _shards_over_gloo(fsdp_plugin, cpu) or cpu
    original(self, mixed_precision, cpu, dynamo_plugin, deepspeed_plugin, fsdp_plugin, *args, **kwargs)
    if fsdp_plugin is not None:
        promote_to_fsdp2(self, fsdp_plugin)
        if fsdp_plugin.fsdp_version == 2:
            require(Feature.FSDP2)
            require_one_job(self)
    if splits_context:
        _start_context_parallel(self, parallelism)
    if kt_config is not None:
        choice.record_plugin(self)


@around(AcceleratorState, "_reset_state", why="It also forgets a KT plugin that was given in Python.", until="Never.")
def reset_state(original: Original, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    choice.forget_plugin()


def _start_context_parallel(state: AcceleratorState, parallelism: ParallelismConfig) -> None:
    if parallelism.total_size != state.num_processes:
        raise ValueError(
            f"This context parallel job has {state.num_processes} processes, but the total_size of its "
            f"ParallelismConfig is {parallelism.total_size}. Change `--num_processes`, or `dp_shard_size`."
        )
    require(Feature.CONTEXT_PARALLEL)
    if "transformers.trainer" in sys.modules:
        activate("transformers.trainer_context_parallel")
