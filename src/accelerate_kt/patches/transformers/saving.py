"""A patch for Transformers' `save_pretrained`, applied once KT is on or one of its checkpoints is loaded."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accelerate_kt.bnb.find import is_quantized
from accelerate_kt.checkpoint import manifest
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.patching.patch import apply, around
from accelerate_kt.utils.module_names import parameters_by_name
from accelerate_kt.utils.overriding import shadowed

_MODULE = "transformers.modeling_utils"


def apply_patches() -> None:
    if _MODULE in sys.modules:
        _patch()


@functools.cache
def _patch() -> None:
    apply([save_pretrained], aliases_in=_MODULE)


@around(
    f"{_MODULE}:PreTrainedModel",
    "save_pretrained",
    why="It replaces a checkpoint's weights, upcasts the experts that the model holds, and calls fp32 experts bf16.",
    until="Never.",
)
def save_pretrained(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    from accelerate_kt.checkpoint.pretrained import needs_decoding, save_decoded, saves_adapter

    call = inspect.signature(original).bind(self, *args, **kwargs)
    given, save = call.arguments, original
    if dist.is_initialized() and dist.get_rank():
        return original(self, *args, **kwargs)
    if hosted_layers(self) and not saves_adapter(self):
        state = self.state_dict() if given.get("state_dict") is None else given["state_dict"]
        if (dtype := _type_of_masters(self, state)) is not None:
            save = functools.partial(_save_as, dtype, original)
        if not has_split_experts(self) and given.get("is_main_process", True) and needs_decoding(state):
            return save_decoded(self, save, call, state)
    if given.get("variant") is None and not saves_adapter(self):
        manifest.set_weights_aside(given["save_directory"])
    with manifest.amending(given["save_directory"]):
        return save(self, *args, **kwargs)


def _type_of_masters(model: Any, state: dict[str, Any]) -> torch.dtype | None:
    """The experts' type, if it is wider than the model's, and the caller has not cast them back."""
    experts = {slot.parameter for layer in hosted_layers(model) for slot in layer.matrix_slots()}
    wider = {
        n: p.dtype for n, p in parameters_by_name(model).items() if p in experts and p.itemsize > model.dtype.itemsize
    }
    is_cast = any(state[name].dtype != dtype for name, dtype in wider.items() if name in state)
    return None if is_cast else max(wider.values(), key=lambda dtype: dtype.itemsize, default=None)


def _save_as(dtype: torch.dtype, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Write the whole model in `dtype`, and say so in its config, since loaders round every weight to that."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    state = model.state_dict() if call.arguments.get("state_dict") is None else call.arguments["state_dict"]
    call.arguments["state_dict"] = _upcast(state, model, dtype)
    config, upload = Path(call.arguments["save_directory"], "config.json"), model._upload_modified_files

    def correct_and_upload(*args: Any, **kwargs: Any) -> Any:
        _declare(config, dtype)
        return upload(*args, **kwargs)

    with shadowed(model, _upload_modified_files=correct_and_upload):
        result = original(*call.args, **call.kwargs)
    if call.arguments.get("is_main_process", True) and config.is_file():
        _declare(config, dtype)
    return result


def _upcast(state: dict[str, Any], model: nn.Module, dtype: torch.dtype) -> dict[str, Any]:
    """Tied weights stay one tensor. Quantized ones, and their scales, keep their type."""
    copies: dict[Any, Tensor] = {}

    def upcast(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype not in (torch.bfloat16, torch.float16) or value.is_meta:
            return value
        place = value.device, value.data_ptr(), value.shape, value.stride()
        if place not in copies:
            copies[place] = value.to("cpu", dtype)
        return copies[place]

    return state if is_quantized(model) else {name: upcast(value) for name, value in state.items()}


def _declare(path: Path, dtype: torch.dtype) -> None:
    def corrected(section: dict[str, Any]) -> dict[str, Any]:
        is_config = isinstance(section.get("dtype"), str) and "model_type" in section
        return section | {"dtype": str(dtype).removeprefix("torch.")} if is_config else section

    path.write_text(json.dumps(json.loads(path.read_bytes(), object_hook=corrected), indent=2) + "\n", "utf-8")
