"""Patches for TRL, applied when an `Accelerator` with KT is made beside it."""

import functools
import importlib.util
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import xxhash
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor

from _accelerate_kt_hook import once_imported
from accelerate_kt.config import keys
from accelerate_kt.fsdp2.units import is_sharded, reshard
from accelerate_kt.loading.from_pretrained import settings_in_force
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.layers.placement import hidden, substituted
from accelerate_kt.moe.materialize import checksum
from accelerate_kt.moe.weights.storage import on_disk_storage
from accelerate_kt.patching.patch import Original, Patch, apply, around, patches_in
from accelerate_kt.prepare.steps import prepare_reference

if TYPE_CHECKING:
    from trl import DPOTrainer, KTOTrainer


@functools.cache
def apply_patches() -> None:
    """Apply each patch once TRL imports its module, so that no job pays for importing trainers that it does not use."""
    for patch in patches_in(sys.modules[__name__]):
        module = str(patch.owner).partition(":")[0]
        if module in sys.modules or importlib.util.find_spec(module) is None:  # a missing one is refused right now
            _apply_once(patch)
        else:
            once_imported(module, functools.partial(_apply_once, patch))


@functools.cache
def _apply_once(patch: Patch) -> None:
    apply([patch], aliases_in="trl", feature="TRL with KT on")


@around(
    "trl.models.utils",
    "prepare_fsdp",
    why="TRL shards a reference model by itself, which would put its experts on the GPUs.",
    until="TRL gives its reference models to `prepare`.",
)
def prepare_fsdp(original: Original, model: nn.Module, accelerator: Accelerator) -> nn.Module:
    if accelerator.state.kt_config is not None and accelerator.is_fsdp2:
        model = prepare_reference(accelerator, model)
    return original(model, accelerator)  # which leaves a sharded model as it is


@around(
    "trl.trainer.callbacks:SyncRefModelCallback",
    "sync_target_model",
    why="After a pass with no backward, part of a sharded reference model is still gathered, and the policy is not.",
    until="TRL reshards first.",
)
def sync_target_model(original: Original, model: nn.Module, target_model: nn.Module, alpha: float) -> None:
    reshard(model)
    reshard(target_model)
    original(model, target_model, alpha)


@around(
    "trl.trainer.utils",
    "align_module_device",
    why="TRL's chunked loss reads the head's weight without calling it, so an offloaded head would run on the CPU.",
    until="Upstream's function knows of FSDP2's offload.",
    since="1.20",
)
@contextmanager
def align_module_device(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[None]:
    used = {module.weight, getattr(module, "bias", None)}  # PEFT's wrapper holds a second head
    on_device = {
        Slot(part, name): parameter.to(parameter.device_mesh.device_type)
        for part in module.modules()
        for name, parameter in part.named_parameters(recurse=False)
        if parameter in used and isinstance(parameter, DTensor) and parameter.is_cpu
    }
    with substituted(on_device), original(module, *args, **kwargs):
        yield


@around(
    "trl.trainer.utils",
    "hash_module",
    why="It would read all experts whole on every rank. Log-probabilities that are cached under it would be used for "
    "experts of another format.",
    until="Never.",
    since="0.29",
)
def hash_module(original: Original, module: nn.Module) -> str:
    if (settings := settings_in_force()) is None:
        return original(module)
    if is_sharded(module):  # no rank has all of it, so nothing that was cached is used
        return uuid.uuid4().hex
    on_disk = {
        Slot(part, name): storage
        for part in module.modules()
        for name, parameter in part.named_parameters(recurse=False)
        if (storage := on_disk_storage(parameter))
    }
    checksums = [checksum(storage, range(storage.shape[:-2].numel())) for storage in on_disk.values()]
    experts = xxhash.xxh3_128_hexdigest(repr((settings.get(keys.EXPERT_WEIGHT_FORMAT), checksums)).encode())
    with hidden(on_disk):
        return original(module) + experts


def _prepare_policy_first(original: Original, self: "DPOTrainer | KTOTrainer", *args: Any, **kwargs: Any) -> Any:
    if self.accelerator.state.kt_config is not None and self.accelerator.is_fsdp2 and self.ref_model is None:
        self.accelerator.prepare(self.model)  # in place, and `train` finds it done
    return original(self, *args, **kwargs)


precompute_for_dpo, precompute_for_kto = (
    around(
        f"trl.trainer.{name.lower()}_trainer:{name}Trainer",
        "_precompute_ref_logps",
        why="Under FSDP it runs a PEFT model that is still on the CPU, and not on the engine.",
        until="TRL prepares the model first.",
        since="1.20",
    )(_prepare_policy_first)
    for name in ("DPO", "KTO")
)
