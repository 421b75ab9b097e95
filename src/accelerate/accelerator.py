"""Patches to `Accelerator`. They import the engine only once it is needed, since that takes a second."""

import functools
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accelerate import Accelerator, utils
from torch import Tensor, nn
from torch.optim import Optimizer

from accelerate_kt.bnb.layers import prepare_4bit_layers
from accelerate_kt.bnb.state_dict import with_scales
from accelerate_kt.bnb.zero import prepare_for_zero
from accelerate_kt.checkpoint import manifest
from accelerate_kt.config.choice import choose_plugin, record_plugin
from accelerate_kt.config.plugin import KTransformersPlugin
from accelerate_kt.distributed.collectives import tensors
from accelerate_kt.distributed.deepspeed_cpu import require_all_processes
from accelerate_kt.fsdp2.cpu import require_one_job
from accelerate_kt.kt_kernel.rank_local import register_fsdp2_rank_local_parameters
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.patches.transformers.loading import patch_loading_once_imported
from accelerate_kt.patching.checks import marker
from accelerate_kt.patching.patch import Original, activate, add, around
from accelerate_kt.watchdog.rank import start_watchdog


@around(
    Accelerator, "__init__", why="Takes `kt_config`. Trainer makes its Accelerator before all else.", until="Never."
)
def init(
    original: Original, self: Accelerator, *args: Any, kt_config: KTransformersPlugin | None = None, **kwargs: Any
) -> None:
    choose_plugin(kt_config)
    original(self, *args, **kwargs)
    record_plugin(self.state)
    if self.state.kt_config is not None:
        require_one_job(self.state)
        start_watchdog()
        patch_loading_once_imported()
        activate("transformers.saving")
    if "transformers.trainer" in sys.modules and (self.state.kt_config or getattr(self.state, "fsdp_plugin", None)):
        activate("transformers.trainer")
        if self.state.kt_config is not None:
            activate("transformers.trainer_checkpoints")
            activate("transformers.trainer_losses")
            if "trl.models.utils" in sys.modules or "trl.trainer.utils" in sys.modules:
                activate("trl")


def _is_loaded_distributed(obj: object) -> bool:
    return isinstance(obj, nn.Module) and any(marker(module, "_device_mesh") is not None for module in obj.modules())


def _require_kt_for_host_experts(accelerator: Accelerator, objects: Iterable[object]) -> None:
    """Raise for host experts on several ranks with KT off: nothing would shard them, or average their gradients."""
    is_alone = accelerator.distributed_type == utils.DistributedType.NO
    models = (obj for obj in objects if isinstance(obj, nn.Module))
    if accelerator.state.kt_config is None and not is_alone and any(map(hosted_layers, models)):
        raise ValueError(
            "This model's experts run on the host, as after `accelerate_kt.from_pretrained`, but this job has KT "
            "off. Launch it with `--use_kt`."
        )


def _recording_baselines(accelerator: Accelerator, objects: Iterable[object]) -> AbstractContextManager[None]:
    """Record the weights as `prepare` leaves them. A checkpoint leaves out only those that stay so."""
    if accelerator.state.kt_config is None:
        return nullcontext()
    from accelerate_kt.checkpoint import base_model

    activate("transformers.saving")  # Transformers may have been imported since
    return base_model.preparing(objects)


@around(
    Accelerator,
    "prepare",
    why="Puts experts on the engine and splits them. Under FSDP2, takes a model and its optimizer in separate calls.",
    until="Never.",
)
def prepare(original: Original, self: Accelerator, *args: Any, device_placement: list[bool] | None = None) -> Any:
    # `distributed_type` first: after `_reset_state()`, only its error says what happened.
    is_fsdp2 = self.distributed_type == utils.DistributedType.FSDP and self.is_fsdp2
    _require_kt_for_host_experts(self, args)
    if self.state.kt_config is None and not is_fsdp2 and not any(map(_is_loaded_distributed, args)):
        return original(self, *args, device_placement=device_placement)
    from accelerate_kt.prepare.steps import prepare

    with _recording_baselines(self, args):
        return prepare(self, functools.partial(original, self), args, device_placement)


@around(
    Accelerator,
    "prepare_model",
    why="Experts stay on the host when the model is moved. FSDP1 gets `ignored_modules` as modules. Trainer brings a "
    "model that Transformers has sharded here, and FSDP settings would be dropped.",
    until="Never.",
)
def prepare_model(
    original: Original,
    self: Accelerator,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> nn.Module:
    _require_kt_for_host_experts(self, [model])
    prepare_4bit_layers(model)
    if self.state.kt_config is None and getattr(self.state, "fsdp_plugin", None) is None:
        return original(self, model, device_placement, evaluation_mode)
    from accelerate_kt.prepare.steps import prepare_model

    with _recording_baselines(self, [model]):
        return prepare_model(self, functools.partial(original, self), model, device_placement, evaluation_mode)


register_rank_local = add(
    Accelerator,
    "register_fsdp2_rank_local_parameters",
    register_fsdp2_rank_local_parameters,
    why="Downstream packages keep kt-kernel's placeholders out of FSDP2 with it.",
    until="Never.",
)


@around(Accelerator, "_prepare_deepspeed", why="DeepSpeed casts quantized weights.", until="DeepSpeed does not.")
def prepare_deepspeed(original: Original, self: Accelerator, *args: Any) -> Any:
    require_all_processes(self)
    prepare_for_zero(self, args)
    return original(self, *args)


@around(Accelerator, "prepare_optimizer", why="Every trainable parameter must really be trained.", until="Never.")
def prepare_optimizer(
    original: Original, self: Accelerator, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Optimizer:
    if self.state.kt_config is not None or self.is_fsdp2:
        from accelerate_kt.optim.guards import guard_optimizer

        guard_optimizer(self, optimizer)
    return original(self, optimizer, *args, **kwargs)


@around(
    Accelerator,
    "clip_grad_norm_",
    why="One norm must cover two devices, several meshes, and each rank's own tensors.",
    until="Never.",
)
def clip_grad_norm(
    original: Original,
    self: Accelerator,
    parameters: Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2,
    *,
    rank_local_parameters: Iterable[Tensor] | None = None,
) -> Tensor | None:
    if self.state.kt_config is None and not self.is_fsdp2 and rank_local_parameters is None:
        return original(self, parameters, max_norm, norm_type)
    from accelerate_kt.optim.clipping import accelerator_clip_grad_norm

    return accelerator_clip_grad_norm(
        self, functools.partial(original, self), parameters, max_norm, norm_type, rank_local_parameters
    )


@around(Accelerator, "clip_grad_value_", why="Before 1.16 it refuses FSDP2.", until="1.15 is no longer supported.")
def clip_grad_value(original: Original, self: Accelerator, parameters: Iterable[Tensor], clip_value: float) -> None:
    if not self.is_fsdp2:
        return original(self, parameters, clip_value)
    self.unscale_gradients()
    return nn.utils.clip_grad_value_(parameters, clip_value)


@around(
    Accelerator, "get_state_dict", why="Split experts must be gathered too, and callers select parts.", until="Never."
)
def get_state_dict(
    original: Original,
    self: Accelerator,
    model: nn.Module,
    unwrap: bool = True,
    adapter_only: bool = False,
    excluded_parameter_names: Iterable[str] = (),
) -> dict[str, Tensor]:
    if not self.is_fsdp2 and adapter_only is False and excluded_parameter_names == ():
        return original(self, model, unwrap)
    from accelerate_kt.checkpoint.state_dict import get_state_dict

    return with_scales(get_state_dict(self, original, model, unwrap, adapter_only, excluded_parameter_names), model)


@around(
    Accelerator,
    "save_state",
    why="A kill leaves half a checkpoint, and `total_limit` deletes the old ones first. Frozen experts need no saving.",
    until="Never.",
)
def save_state(original: Original, self: Accelerator, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
    if self.state.kt_config is None:
        return original(self, output_dir, *args, **kwargs)
    from accelerate_kt.checkpoint.state import save_state

    return save_state(self, functools.partial(original, self), output_dir, *args, **kwargs)


@around(
    Accelerator,
    "save_model",
    why="It gathers all experts on rank 0, and can replace a file that a checkpoint's manifest lists.",
    until="Never.",
)
def save_model(
    original: Original, self: Accelerator, model: nn.Module, save_directory: str, *args: Any, **kwargs: Any
) -> None:
    if hosted_layers(model):
        from accelerate_kt.checkpoint.pretrained import needs_dequantizing, save_model

        is_alone = self.distributed_type == utils.DistributedType.NO
        if (self.is_fsdp2 and has_split_experts(model)) or (is_alone and needs_dequantizing(model.state_dict())):
            return save_model(self, functools.partial(original, self), model, save_directory, *args, **kwargs)
    with manifest.amending(save_directory, whole_model=True) if self.is_main_process else nullcontext():
        return original(self, model, save_directory, *args, **kwargs)


@around(
    Accelerator,
    "load_state",
    why="It finds a bad file only after it has loaded others, and knows only the layout that it would write.",
    until="Never.",
)
def load_state(
    original: Original,
    self: Accelerator,
    input_dir: str | None = None,
    load_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> None:
    is_readable = self.is_fsdp2 or self.distributed_type == utils.DistributedType.NO
    if self.state.kt_config is None and not (is_readable and manifest.is_in(input_dir)):
        if self.distributed_type != utils.DistributedType.FSDP or (load_kwargs or {}).get("weights_only", True):
            return original(self, input_dir, load_kwargs, **kwargs)
        from accelerate_kt.checkpoint.fsdp import trusting_optimizers

        with trusting_optimizers(sys.modules[Accelerator.__module__]):
            return original(self, input_dir, load_kwargs, **kwargs)
    from accelerate_kt.checkpoint.state import load_state

    return load_state(self, functools.partial(original, self), input_dir, load_kwargs, **kwargs)


@around(
    Accelerator,
    "gather_for_metrics",
    why="A dictionary that holds objects comes back as its keys, and an empty list on one rank hangs the others.",
    until="Upstream gathers a dictionary entry by entry, and an empty list as objects.",
)
def gather_for_metrics(original: Original, self: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    return tensors.gather_for_metrics(functools.partial(original, self), input_data, use_gather_object)


@around(
    Accelerator,
    "unwrap_model",
    why="`extract_model_from_parallel` can unwrap at every depth, but the method cannot ask it to.",
    until="Upstream's method takes `recursive`.",
)
def unwrap_model(
    original: Original, self: Accelerator, *args: Any, recursive: bool = False, **kwargs: Any
) -> nn.Module:
    if recursive:
        return utils.extract_model_from_parallel(*args, recursive=True, **kwargs)
    return original(self, *args, **kwargs)


@around(
    Accelerator,
    "maybe_context_parallel",
    why="torch's ring has no CPU kernel, and nothing keeps masks, positions and losses right across the ranks.",
    until="Never.",
)
def maybe_context_parallel(
    original: Original,
    self: Accelerator,
    buffers: list[Tensor] | None = None,
    buffer_seq_dims: list[int] | None = None,
    no_restore_buffers: set[Tensor] | None = None,
) -> AbstractContextManager[None]:
    if not getattr(self.parallelism_config, "cp_enabled", False):
        return original(self, buffers, buffer_seq_dims, no_restore_buffers)
    from accelerate_kt.context_parallel.context import split_tensors

    return split_tensors(self, buffers, buffer_seq_dims, no_restore_buffers)
