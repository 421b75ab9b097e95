"""Loading a model with its experts left on disk, and reading one expert from there later.

`from_pretrained` thus needs no other rank, and need not know what will train. A model that is never prepared, as when
rank 0 alone merges an adapter, works as it would have.
"""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from importlib import metadata
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
import xxhash
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from accelerate_kt.config import keys
from accelerate_kt.kernels.grouped_gemm import upcast_expert
from accelerate_kt.loading.files import StoredTensor, Tensors, decoded, first_unreadable, open_shards
from accelerate_kt.loading.layout import Layout, Part
from accelerate_kt.loading.llama4 import stacked
from accelerate_kt.moe.attach import attach, host_slots
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.layers.find import find_layers, lora_wrappers
from accelerate_kt.moe.materialize import materialize
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights.lazy import LazyParameter
from accelerate_kt.moe.weights.memory_check import warn_before_loading
from accelerate_kt.moe.weights.storage import OnDisk, Provenance, choose_format, on_disk_storage
from accelerate_kt.quantization.base import Format, QuantizedTensor, concatenate_rows
from accelerate_kt.quantization.registry import Settings, quantization_of, requested_format
from accelerate_kt.utils.limits import local_ranks
from accelerate_kt.utils.log import announce

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.modeling_utils import LoadStateDictConfig
    from transformers.utils.loading_report import LoadStateDictInfo

Loaded = tuple["LoadStateDictInfo", dict[str, Any]]  # what Transformers' `_load_pretrained_model` returns
_SCALES = (".weight_scale", ".weight_scale_inv")
_REMEDY = "Load the unquantized model, and set `kt_expert_weight_format`."


class Checkpoint(NamedTuple):
    """A pretrained model's opened files."""

    name: str
    tensors: Tensors
    format: str | None  # if it is quantized
    files: Hashable  # equal on ranks that have opened the very same files
    folder: str
    decoding: str  # all else that decides which values are read from them


def open_checkpoint(
    name: str, model_type: str, files: list[str], index: dict[str, str], quantization: Settings | None
) -> Checkpoint:
    """List the tensors in a model's safetensors files, and refuse quantized ones that cannot be read.

    `quantization` is the model's `quantization_config`, or None if a quantizer of Transformers reads the files.
    """
    tensors, folder = open_shards(files, index), os.path.realpath(os.path.dirname(files[0]))
    if quantization == {} and first_unreadable(tensors):
        quantization = _saved_quantization(Path(folder, "config.json"))
    has_scales = quantization is not None and any(key.endswith(_SCALES) for key in tensors)
    try:
        tensors, format = (
            (tensors, None) if quantization is None else decoded(tensors, quantization, torch.float32, _REMEDY)
        )
        if (format or has_scales) and (key := first_unreadable(tensors)):
            raise ValueError(f"`{key}` is not part of its format")
        tensors = stacked(tensors, model_type) if format else tensors
    except ValueError as error:
        raise ValueError(f"The quantization of {name} is not supported: {error}. {_REMEDY}") from error
    # Without the device's number, which differs between the machines that mount one shared folder.
    identities = tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files))
    decoding = json.dumps([model_type, quantization, metadata.version("transformers")], sort_keys=True, default=str)
    return Checkpoint(name, tensors, format, hash(identities), folder, decoding)


def _saved_quantization(file: Path) -> Settings:
    """Read the checkpoint's own settings, for a script that passes a `config` without them, as a loaded model has."""
    config = json.loads(file.read_bytes()) if file.exists() else {}
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    return settings and {"expert_dtype": config.get("expert_dtype"), **settings}


def expert_matrices(model: nn.Module, settings: keys.Settings) -> dict[str, Slot]:
    """Find the expert matrices that can stay on disk, by name. If the engine cannot run them, `prepare` says why."""
    try:
        layers = find_layers(model, settings.get(keys.EXPERT_MODULES))
    except ValueError:
        return {}
    paths = {module: path for path, module in model.named_modules()}
    slots = {f"{paths[slot.module]}.{slot.name}": slot for layer in layers for slot in layer.matrix_slots()}
    is_tied = any(name in slots for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair)
    return {} if is_tied or not all(slot.parameter.is_meta for slot in slots.values()) else slots


def load_without_experts(
    model: "PreTrainedModel",
    checkpoint: Checkpoint,
    slots: dict[str, Slot],
    load_config: "LoadStateDictConfig",
    settings: keys.Settings,
    load: Callable[[dict[str, Any], list[str]], Loaded],
) -> Loaded:
    """Put lazy parameters into `slots`, and let Transformers load the rest.

    `load` takes a state dict and the names to expect. It also gets any experts that cannot be read one by one.
    """
    requested = requested_format(settings.get(keys.EXPERT_WEIGHT_FORMAT))
    layout = Layout(checkpoint, model, transforms=load_config.weight_mapping)
    sources = _sources(layout, slots)
    deferred = {key for name in sources for key in layout.keys_of(name)}
    needs_tensors = getattr(load_config.hf_quantizer, "pre_quantized", False)
    rest = {key: stored for key, stored in checkpoint.tensors.items() if key not in deferred}
    state = {key: stored.read() if needs_tensors else _LazySlice(stored) for key, stored in rest.items()}
    lazy = {name: _on_disk(slots[name].parameter, source, checkpoint) for name, source in sources.items()}
    dense = [parameter for name, parameter in model.named_parameters() if name not in sources]
    formats = {parameter: choose_format(parameter, requested, trains=False) for parameter in lazy.values()}
    formats = {} if settings.get(keys.EXPERT_CACHE) else formats
    warn_before_loading(model, formats, dense, local_ranks() / int(os.environ.get("WORLD_SIZE", "1")))
    result = load(state, [name for name in model.state_dict() if name not in sources])
    # Transformers reports a conversion that failed by itself.
    missing = [] if result[0].conversion_errors else sorted(result[0].missing_keys - sources.keys())
    if absent := [name for name in missing if name in slots or (not slots and ".experts." in name)]:
        if needs_tensors:
            method = json.dumps(quantization_of(model.config).get("quant_method"))  # it may be an enum's member
            raise ValueError(
                f"The experts of {checkpoint.name} are quantized with {method}, which "
                f"neither the engine nor Transformers loads into `{absent[0]}`. {_REMEDY}"
            )
        raise ValueError(
            f"The files of {checkpoint.name} hold nothing that Transformers loads into `{absent[0]}`, so those experts "
            f"would be random. Check that the class, {type(model).__name__}, and the `model_type`, "
            f"`{model.config.model_type}`, are those of the checkpoint."
        )
    if checkpoint.format:
        _say_if_dequantized(checkpoint.format, slots, sources)
    for name, parameter in lazy.items():
        slots[name].module._parameters[slots[name].name] = parameter
        result[0].missing_keys.discard(name)
    if sources:
        _run_on_engine_if_called(model, settings)
    return result


def _sources(layout: Layout[Checkpoint], names: Iterable[str]) -> dict[str, "FileSource"]:
    """Return a source for each of these parameters that can be read expert by expert."""
    sources = {}
    for name in names:
        try:
            sources[name] = FileSource(layout, name)
        except ValueError:
            continue
    # A stored tensor can feed several parameters. Transformers then loads all of them, if it loads any.
    while mixed := [
        n for n in sources for key in layout.keys_of(n) if not sources.keys() >= set(layout.parameters_in(key))
    ]:
        del sources[mixed[0]]
    return sources


class _LazySlice:
    """A stored tensor that Transformers reads when it needs it, as it does a slice of safetensors."""

    def __init__(self, stored: StoredTensor) -> None:
        self._stored = stored

    def __getitem__(self, index: slice | EllipsisType) -> Tensor:
        return self._stored.read()[index]


def _on_disk(meta: nn.Parameter, source: "FileSource", checkpoint: Checkpoint) -> nn.Parameter:
    storage = OnDisk(shape=meta.shape, dtype=meta.dtype, source=source, files=checkpoint.files)
    parameter = LazyParameter(storage, meta.requires_grad)
    vars(parameter)["_is_hf_initialized"] = True
    return parameter


def _say_if_dequantized(format: str, slots: dict[str, Slot], sources: dict[str, "FileSource"]) -> None:
    if not slots:
        announce(
            f"The engine cannot hold this model's experts, or it is spread over devices, so {format} is dequantized."
        )
    elif names := [name for name in slots if name not in sources or sources[name].format is None]:
        announce(f"`{names[0]}` cannot stay as {format}, and is dequantized. `kt_expert_weight_format` can shrink it.")


def _run_on_engine_if_called(model: "PreTrainedModel", settings: keys.Settings) -> None:
    """Attach the engine at a forward pass before `prepare`, in which stock code would read every expert whole."""
    handles: list[RemovableHandle] = []
    hook = functools.partial(_before_forward, model, [(key.name, value) for key, value in settings.items()], handles)
    # The base model too, since PEFT skips the outermost module's hooks.
    handles += [module.register_forward_pre_hook(hook) for module in {model, model.base_model}]


@torch.compiler.disable
def _before_forward(
    model: nn.Module, settings: list[tuple[str, object]], handles: list[RemovableHandle], *_: object
) -> None:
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


class _Piece(NamedTuple):
    """What one stored tensor contributes to one expert's matrix."""

    stored: StoredTensor
    expert: int | None  # its index in the stored tensor, if that has several experts
    part: Part


class FileSource:
    """Reads one expert of a parameter, from however many tensors the checkpoint has it in. See `storage.Source`."""

    def __init__(self, layout: Layout[Checkpoint], name: str) -> None:
        """Raise a `ValueError` if the files do not hold all of the parameter, expert by expert."""
        self._shape = layout.state[name].shape[-2:]
        self._pieces = _pieces_by_expert(layout, name)
        dtypes = {piece.stored.dtype for pieces in self._pieces.values() for piece in pieces}
        self.dtype = functools.reduce(torch.promote_types, dtypes)
        formats = {piece.stored.format for pieces in self._pieces.values() for piece in pieces}
        stays_quantized = len(formats) == 1 and all(map(self._are_rows, self._pieces.values()))
        self.format: Format | None = formats.pop() if stays_quantized else None
        recipe = layout.base.files, layout.base.decoding, sorted(layout.keys_of(name))
        self.provenance = Provenance(layout.base.folder, name, xxhash.xxh3_128_hexdigest(repr(recipe).encode()))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def read(self, expert: int) -> Tensor:
        result = torch.empty(self._shape, dtype=self.dtype, device="cpu")
        for stored, index, part in self._pieces[expert]:
            if stored.read_quantized is None:
                values = stored.read() if index is None else stored.read()[index]
            else:
                stack = stored.read_quantized()
                values = upcast_expert(stack[None] if index is None else stack, index or 0, self.dtype)
            if part.rows is ...:  # it is stored just as the model has it
                return values
            result.view(-1)[part.positions] = values.flatten()[part.stored_positions].to(self.dtype)
        return result

    def read_quantized(self, expert: int) -> QuantizedTensor:
        stacks = [(stored.read_quantized(), i) for stored, i, _ in self._pieces[expert] if stored.read_quantized]
        parts = [stack if index is None else stack[index] for stack, index in stacks]
        if len(parts) > 1 and any(part.is_transposed for part in parts):
            raise ValueError("Transposed quantized weights cannot be joined. Set `kt_expert_weight_format` to bf16.")
        return concatenate_rows(parts)

    def _are_rows(self, pieces: list[_Piece]) -> bool:
        """Whether each piece is quantized, and goes into the matrix as it is, below the one before."""
        end = 0
        for stored, _, part in pieces:
            size = stored.shape[-2:].numel()
            spans = [
                (part.stored_positions, range(size), size),
                (part.positions, range(end, end + size), self._shape.numel()),
            ]
            if not all(isinstance(span, slice) and range(total)[span] == whole for span, whole, total in spans):
                return False
            if stored.read_quantized is None or stored.shape[-1] != self._shape[-1]:
                return False
            end += size
        return True


def _pieces_by_expert(layout: Layout[Checkpoint], name: str) -> dict[int, list[_Piece]]:
    shape, tensors = layout.state[name].shape, layout.base.tensors
    experts = range(shape[:-2].numel())
    if key := layout.stored_name(name):
        layout.require_shape(name, tensors[key].shape, shape)
        if apart := tensors[key].experts:
            return {e: [_Piece(apart[e], None, Part(name, ..., ...))] for e in experts}
        return {e: [_Piece(tensors[key], e if len(shape) == 3 else None, Part(name, ..., ...))] for e in experts}
    pieces = defaultdict(list)
    for key in layout.keys_of(name):
        for part in layout.parts(key):
            if part.parameter == name and isinstance(part.rows, slice):
                index = part.stored_rows.start if isinstance(part.stored_rows, slice) else None
                pieces[part.rows.start].append(_Piece(tensors[key], index, part))
    if set(pieces) != set(experts):
        raise ValueError(f"The files of {layout.base.name} do not hold each of the {len(experts)} experts of `{name}`.")
    return {
        e: sorted(found, key=lambda piece: getattr(piece.part.positions, "start", 0)) for e, found in pieces.items()
    }
