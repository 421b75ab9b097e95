"""The engine is imported only once it is needed: it loads parts of torch that take a second."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator, utils
from torch import nn

from accelerate_kt.collectives import metrics
from accelerate_kt.config.plugin import KTransformersPlugin, checked_plugin, record_plugin
from accelerate_kt.experts.registry import has_split_experts, hosted_layers
from accelerate_kt.fsdp2.cpu import require_one_job
from accelerate_kt.patching.patch import around

Original = Callable[..., Any]


@around(
    Accelerator, "__init__", why="Takes `kt_config`. Trainer makes its Accelerator before all else.", until="Never."
)
def init(
    original: Original, self: Accelerator, *args: Any, kt_config: KTransformersPlugin | None = None, **kwargs: Any
) -> None:
    checked_plugin(kt_config)
    original(self, *args, **kwargs)
    record_plugin(self.state, kt_config)
    if self.state.kt_config is not None:
        require_one_job(self.state)
    if "transformers.trainer" in sys.modules and (self.state.kt_config or getattr(self.state, "fsdp_plugin", None)):
        from accelerate_kt.integrations.trainer import patch_trainer

        patch_trainer()


@around(Accelerator, "prepare", why="Puts experts on the engine, and splits them between ranks.", until="Never.")
def prepare(original: Original, self: Accelerator, *args: Any, device_placement: Any = None) -> Any:
    if self.state.kt_config is None:
        return original(self, *args, device_placement=device_placement)
    from accelerate_kt.prepare import prepare

    return prepare(self, functools.partial(original, self), args, device_placement)


@around(Accelerator, "prepare_model", why="Experts stay on the host when the model is moved.", until="Never.")
def prepare_model(
    original: Original,
    self: Accelerator,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> nn.Module:
    if self.state.kt_config is None:
        return original(self, model, device_placement, evaluation_mode)
    from accelerate_kt.prepare import prepare_model

    return prepare_model(self, functools.partial(original, self), model, device_placement, evaluation_mode)


@around(Accelerator, "prepare_optimizer", why="Every trainable parameter must really be trained.", until="Never.")
def prepare_optimizer(original: Original, self: Accelerator, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if self.state.kt_config is not None:
        from accelerate_kt.guards import watch_optimizer

        watch_optimizer(self, optimizer)
    return original(self, optimizer, *args, **kwargs)


@around(Accelerator, "clip_grad_norm_", why="One norm must cover two devices and two meshes.", until="Never.")
def clip_grad_norm(
    original: Original, self: Accelerator, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    if self.state.kt_config is None or not any(map(hosted_layers, self._models)):
        return original(self, parameters, max_norm, norm_type)
    from accelerate_kt.experts.ranks import host_ranks
    from accelerate_kt.fsdp2.clipping import clip_norm

    self.unscale_gradients()
    return clip_norm(parameters, max_norm, norm_type, host_ranks() if self.is_fsdp2 else None).to(self.device)


@around(Accelerator, "clip_grad_value_", why="Before 1.16 it refuses FSDP2.", until="1.15 is no longer supported.")
def clip_grad_value(original: Original, self: Accelerator, parameters: Any, clip_value: float) -> None:
    if self.state.kt_config is None or not self.is_fsdp2:
        return original(self, parameters, clip_value)
    self.unscale_gradients()
    return nn.utils.clip_grad_value_(parameters, clip_value)


@around(Accelerator, "get_state_dict", why="Split experts must be gathered too.", until="Never.")
def get_state_dict(original: Original, self: Accelerator, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if self.state.kt_config is None or not has_split_experts(model):
        return original(self, model, *args, **kwargs)
    from accelerate_kt.fsdp2.state import full_state_dict

    return full_state_dict(model)


@around(
    Accelerator,
    "gather_for_metrics",
    why="A dictionary that holds objects comes back as its keys, and an empty list on one rank hangs the others.",
    until="Upstream gathers a dictionary entry by entry, and an empty list as objects.",
)
def gather_for_metrics(original: Original, self: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    return metrics.gather_for_metrics(functools.partial(original, self), input_data, use_gather_object)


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
