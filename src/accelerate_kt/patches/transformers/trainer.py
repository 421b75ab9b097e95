"""Patches for Transformers' `Trainer`, applied when an `Accelerator` with KT or FSDP2 is made beside it."""

import functools
import os
from typing import Any

from torch import nn
from transformers import Trainer

from accelerate_kt.checkpoint.pretrained import save_gathered, saves_adapter
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.presharded import sharded_by_transformers
from accelerate_kt.kt_kernel.wrappers import kernel_wrappers
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.moe.stats import Stats, stats
from accelerate_kt.moe.trainable import named_splits
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.prepare.steps import choose_experts_now, place_experts
from accelerate_kt.utils.record import record_of, update_record
from accelerate_kt.watchdog.store_barrier import require_all_ranks


@functools.cache
def apply_patches() -> None:
    require(Feature.TRAINER)
    apply_module(__name__, aliases_in="transformers.trainer", feature=Feature.TRAINER)


def uses_kt(trainer: Trainer) -> bool:
    """Return whether the trainer's job has KT on."""
    return trainer.accelerator.state.kt_config is not None


@around(
    Trainer,
    "__init__",
    why="On ranks it would build its optimizer, and TRL its reference model, before the experts to train are chosen.",
    until="Never.",
)
def init(original: Original, self: Trainer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if uses_kt(self) and self.model is not None:
        choose_experts_now(self.accelerator, self.model)
        if named_splits(self.model) and getattr(self.args, "use_vllm", False):
            raise ValueError(
                "With `kt_trainable_experts`, a parameter holds only the chosen experts, and TRL would send that to "
                "vLLM. Set `use_vllm=False`, or leave `kt_trainable_experts` out."
            )


@around(
    Trainer,
    "_move_model_to_device",
    why="Trainer moves the whole model to the accelerator before `prepare` sees it.",
    until="Trainer leaves placement to `prepare`.",
)
def move_model(original: Original, self: Trainer, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if uses_kt(self):
        place_experts(self.accelerator, model)
    return original(self, model, *args, **kwargs)


@around(
    Trainer,
    "_wrap_model",
    why="DataParallel would copy the experts to every GPU, and Trainer would then skip `prepare`.",
    until="Trainer drops DataParallel.",
)
def wrap_model(original: Original, self: Trainer, *args: Any, **kwargs: Any) -> Any:
    if uses_kt(self) and self.args.n_gpu > 1:
        raise ValueError(
            f"One process sees {self.args.n_gpu} GPUs, and host experts cannot run under DataParallel. Launch with "
            f"`--num_processes {self.args.n_gpu}`, or choose one GPU with `--gpu_ids 0`."
        )
    return original(self, *args, **kwargs)


@around(
    Trainer,
    "_has_mixed_mesh_grads",
    why="With two meshes Trainer clips by itself: it stacks norms from two devices, and does not unscale.",
    until="Trainer always calls `Accelerator.clip_grad_norm_`.",
    since="5.17",
)
def has_mixed_mesh_grads(original: Original, self: Trainer, model: nn.Module) -> bool:
    return not (hosted_layers(model) or self.accelerator.is_fsdp2) and original(self, model)


@around(Trainer, "_inner_training_loop", why="The engine's figures in the first log start here.", until="Never.")
def training_loop(original: Original, self: Trainer, *args: Any, **kwargs: Any) -> Any:
    update_record(self, logged_stats=_stats(self))
    return original(self, *args, **kwargs)


@around(Trainer, "log", why="Adds the engine's figures since the last log, for trackers to plot.", until="Never.")
def log(original: Original, self: Trainer, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
    ends_evaluation = any(name.endswith("_samples_per_second") for name in logs)  # whose passes count in no step
    if ("loss" in logs or ends_evaluation) and (now := _stats(self)):
        earlier = record_of(self).get("logged_stats")
        update_record(self, logged_stats=now)
        if "loss" in logs:
            logs.update({f"kt_{name}": value for name, value in (now - earlier if earlier else now).scalars().items()})
    return original(self, logs, *args, **kwargs)


def _stats(trainer: Trainer) -> Stats | None:
    model = trainer.model
    return stats(model) if model is not None and uses_kt(trainer) and hosted_layers(model) else None


@around(
    Trainer,
    "save_model",
    why="With SHARDED_STATE_DICT it silently writes nothing. It gathers all experts on rank 0, even for an adapter.",
    until="Trainer does neither.",
)
def save_model(original: Original, self: Trainer, output_dir: str | None = None, _internal_call: bool = False) -> None:
    accelerator, model = self.accelerator, self.model
    if model is None or not accelerator.is_fsdp2:
        return original(self, output_dir, _internal_call)
    is_sharded = "SHARDED_STATE_DICT" in str(accelerator.state.fsdp_plugin.state_dict_type)
    is_adapter, folder = saves_adapter(model), os.fspath(output_dir or self.args.output_dir or ".")
    if has_split_experts(model) and (is_adapter or not (is_sharded and _internal_call)):
        save_gathered(model, folder, lambda path, state: self._save(path, state_dict=state))
    # A checkpoint holds the sharded weights anyway, but only `_save` writes kt-kernel's experts.
    elif is_sharded and (not _internal_call or (kernel_wrappers(model) and not is_adapter)):
        require_all_ranks("save the model")
        state = accelerator.get_state_dict(model)
        with Ranks().failing_together():
            if self.args.should_save or sharded_by_transformers(model):  # whose `save_pretrained` waits for all ranks
                self._save(folder, state_dict=state)
    else:
        return original(self, output_dir, _internal_call)
    accelerator.wait_for_everyone()
    if self.args.push_to_hub and not _internal_call:
        self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
    return None
