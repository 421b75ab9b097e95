"""A patch for Transformers' `save_pretrained`, applied once KT is on or one of its checkpoints is loaded."""

import functools
import inspect
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accelerate_kt.bnb.find import is_quantized
from accelerate_kt.checkpoint import manifest
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.patches.instances import UPLOAD_MODIFIED_FILES
from accelerate_kt.patching.patch import Original, apply, around
from accelerate_kt.utils.module_names import parameters_by_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MODULE = "transformers.modeling_utils"


def apply_patches() -> None:
    """Patch `save_pretrained` if Transformers' models have been imported."""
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
def save_pretrained(original: Original, self: "PreTrainedModel", *args: Any, **kwargs: Any) -> object:
    from accelerate_kt.checkpoint.pretrained import needs_dequantizing, save_dequantized, saves_adapter

    call = inspect.signature(original).bind(self, *args, **kwargs)
    given, save = call.arguments, original
    if dist.is_initialized() and dist.get_rank():
        return original(self, *args, **kwargs)
    if hosted_layers(self) and not saves_adapter(self):
        state = self.state_dict() if given.get("state_dict") is None else given["state_dict"]
        if (dtype := _master_dtype(self, state)) is not None:
            save = functools.partial(_save_as, dtype, original)
        if not has_split_experts(self) and given.get("is_main_process", True) and needs_dequantizing(state):
            return save_dequantized(self, save, call, state)
    is_whole_model = given.get("variant") is None and not saves_adapter(self)
    with manifest.amending(given["save_directory"], is_whole_model):
        return save(self, *args, **kwargs)


def _master_dtype(model: "PreTrainedModel", state: dict[str, Any]) -> torch.dtype | None:
    """Return the experts' dtype if it is more precise than the model's, unless the caller has cast them back."""
    experts = {slot.parameter for layer in hosted_layers(model) for slot in layer.matrix_slots()}
    masters = {
        n: p.dtype for n, p in parameters_by_name(model).items() if p in experts and p.itemsize > model.dtype.itemsize
    }
    is_cast = any(state[name].dtype != dtype for name, dtype in masters.items() if name in state)
    return None if is_cast else max(masters.values(), key=lambda dtype: dtype.itemsize, default=None)


def _save_as(dtype: torch.dtype, original: Original, model: "PreTrainedModel", *args: Any, **kwargs: Any) -> object:
    """Write the whole model in `dtype`, and say so in its config, since loaders round every weight to that."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    state = model.state_dict() if call.arguments.get("state_dict") is None else call.arguments["state_dict"]
    call.arguments["state_dict"] = _upcast(state, model, dtype)
    config, upload = Path(call.arguments["save_directory"], "config.json"), model._upload_modified_files

    def correct_and_upload(*args: Any, **kwargs: Any) -> object:
        _write_config_dtype(config, dtype)
        return upload(*args, **kwargs)

    with UPLOAD_MODIFIED_FILES.during(model, correct_and_upload):
        result = original(*call.args, **call.kwargs)
    if call.arguments.get("is_main_process", True) and config.is_file():
        _write_config_dtype(config, dtype)
    return result


def _upcast(state: dict[str, Any], model: nn.Module, dtype: torch.dtype) -> dict[str, Any]:
    """Upcast the 16-bit entries. Tied weights stay one tensor, and a quantized model keeps its dtypes."""
    copies: dict[object, Tensor] = {}

    def upcast(value: object) -> object:
        if not isinstance(value, Tensor) or value.dtype not in (torch.bfloat16, torch.float16) or value.is_meta:
            return value
        memory = value.device, value.data_ptr(), value.shape, value.stride()
        if memory not in copies:
            copies[memory] = value.to("cpu", dtype)
        return copies[memory]

    return state if is_quantized(model) else {name: upcast(value) for name, value in state.items()}


def _write_config_dtype(path: Path, dtype: torch.dtype) -> None:
    def corrected(section: dict[str, Any]) -> dict[str, Any]:
        is_config = isinstance(section.get("dtype"), str) and "model_type" in section
        return section | {"dtype": str(dtype).removeprefix("torch.")} if is_config else section

    path.write_text(json.dumps(json.loads(path.read_bytes(), object_hook=corrected), indent=2) + "\n", "utf-8")
