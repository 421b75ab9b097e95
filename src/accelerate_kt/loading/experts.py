"""Loading a model with its experts left in their files.

`from_pretrained` thus needs no other rank, and need not know what will train. A model that is never prepared, as when
rank 0 alone merges an adapter, works as it would have.
"""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accelerate_kt.config import keys
from accelerate_kt.loading.files import Stored, Tensors, dequantized, first_unreadable, open_shards
from accelerate_kt.loading.layout import Layout
from accelerate_kt.loading.sources import FileSource
from accelerate_kt.moe.attach import attach, host_slots
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.layers.find import find_layers, lora_wrappers
from accelerate_kt.moe.materialize import materialize
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights.lazy import LazyParameter
from accelerate_kt.moe.weights.memory_check import warn_before_loading
from accelerate_kt.moe.weights.states import choose_format, requested_format
from accelerate_kt.moe.weights.storage import OnDisk, on_disk_storage
from accelerate_kt.quantization.base import CheckpointFormat
from accelerate_kt.utils.limits import local_ranks
from accelerate_kt.utils.log import announce

_REMEDY = "Load the unquantized model, and set `kt_expert_weight_format`."


class Checkpoint(NamedTuple):
    name: str
    tensors: Tensors
    files: Hashable  # see `OnDisk`


class _OnRequest:
    """As Transformers takes a tensor that is not read yet."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored

    def __getitem__(self, index: Any) -> Tensor:
        return self._stored.read()[index]


def expert_matrices(model: nn.Module, settings: keys.Settings) -> dict[str, Slot]:
    """None if the engine cannot run them. `prepare` says why, if the model gets there."""
    try:
        layers = find_layers(model, settings.get(keys.EXPERT_MODULES))
    except ValueError:
        return {}
    paths = {module: path for path, module in model.named_modules()}
    slots = {f"{paths[slot.module]}.{slot.name}": slot for layer in layers for slot in layer.matrix_slots()}
    is_tied = not slots.keys().isdisjoint(
        name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair
    )
    return {} if is_tied or not all(slot.parameter.is_meta for slot in slots.values()) else slots


def open_checkpoint(name: str, files: list[str], index: dict[str, str], kind: CheckpointFormat | None) -> Checkpoint:
    tensors = open_shards(files, index)
    if kind is not None:
        try:
            tensors = dequantized(tensors, kind, torch.float32, _REMEDY)
            if key := first_unreadable(tensors):
                raise ValueError(f"`{key}` is not part of its format")
        except ValueError as error:
            raise ValueError(f"The quantization of {name} is not supported: {error}. {_REMEDY}") from error
    # Without the device's number, which differs between the machines that mount one shared folder.
    identities = tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files))
    return Checkpoint(name, tensors, hash(identities))


def load_without_experts(
    model: nn.Module,
    checkpoint: Checkpoint,
    kind: CheckpointFormat | None,
    slots: dict[str, Slot],
    load_config: Any,
    settings: keys.Settings,
    load: Callable[[dict[str, Any], list[str]], Any],
) -> Any:
    """`load` is Transformers' own. It gets the rest, and any experts that cannot be read one by one."""
    chosen = requested_format(settings.get(keys.EXPERT_WEIGHT_FORMAT))
    layout, sources = Layout(checkpoint, model, transforms=load_config.weight_mapping), {}
    for name in slots:
        try:
            sources[name] = FileSource(layout, name, kind)
        except ValueError:
            continue
    # A stored tensor can feed several parameters. Transformers then loads all of them, if it loads any.
    while mixed := [
        n for n in sources for key in layout.keys_of(n) if not sources.keys() >= set(layout.parameters_in(key))
    ]:
        del sources[mixed[0]]
    deferred = {key for name in sources for key in layout.keys_of(name)}
    needs_tensors = getattr(load_config.hf_quantizer, "pre_quantized", False)
    rest = {key: stored for key, stored in checkpoint.tensors.items() if key not in deferred}
    state = {key: stored.read() if needs_tensors else _OnRequest(stored) for key, stored in rest.items()}
    stand_ins = {name: _stand_in(slots[name].parameter, source, checkpoint) for name, source in sources.items()}
    dense = [parameter for name, parameter in model.named_parameters() if name not in sources]
    forms = {stand_in: choose_format(stand_in, chosen, trains=False) for stand_in in stand_ins.values()}
    warn_before_loading(model, forms, dense, local_ranks() / int(os.environ.get("WORLD_SIZE", "1")))
    result = load(state, [name for name in model.state_dict() if name not in sources])
    if kind and not slots:
        announce(
            f"The engine cannot hold this model's experts, or it is spread over devices, so {kind.name} is widened."
        )
    if kind and (widened := [name for name in slots if name not in sources or sources[name].format is None]):
        announce(f"`{widened[0]}` cannot stay as {kind.name}, and is widened. `kt_expert_weight_format` can narrow it.")
    for name, stand_in in stand_ins.items():
        slots[name].module._parameters[slots[name].name] = stand_in
        result[0].missing_keys.discard(name)
    if sources:
        _run_on_engine_if_called(model, settings)
    return result


def _stand_in(meta: nn.Parameter, source: FileSource, checkpoint: Checkpoint) -> nn.Parameter:
    stand_in = LazyParameter(
        OnDisk(shape=meta.shape, dtype=meta.dtype, source=source, files=checkpoint.files), meta.requires_grad
    )
    vars(stand_in)["_is_hf_initialized"] = True
    return stand_in


def _run_on_engine_if_called(model: Any, settings: keys.Settings) -> None:
    """A forward pass before `prepare` would otherwise widen every expert. PEFT skips the outermost module's hooks."""
    handles: list[Any] = []
    hook = functools.partial(_before_a_pass, model, [(key.name, value) for key, value in settings.items()], handles)
    handles += [module.register_forward_pre_hook(hook) for module in {model, model.base_model}]


@torch.compiler.disable
def _before_a_pass(model: nn.Module, settings: list[tuple[str, Any]], handles: list[Any], *_: Any) -> None:
    if not hosted_layers(model) and any(map(on_disk_storage, model.parameters())):
        attach(model, {keys.BY_NAME[name]: value for name, value in settings})
    layers = [layer for layer in hosted_layers(model) if not layer.is_prepared]
    if not layers:
        for handle in handles:
            handle.remove()
        return
    wrappers = lora_wrappers(model)  # PEFT may have come since, and would build full-size weights
    for layer in layers:
        layer.take_over(wrappers[layer.module])
    if any(on_disk_storage(slot.parameter) for slot in host_slots(model)):
        with torch.inference_mode(False):
            materialize(model, may_train=False)
