"""Finding the weights to export in an adapter's or a checkpoint's folder."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from accelerate_kt.checkpoint import commit, manifest
from accelerate_kt.cli.export.files import mapped_tensors, read_json, tensors_in
from accelerate_kt.kt_kernel import fused_lora
from accelerate_kt.loading.files import StoredTensor, Tensors
from accelerate_kt.moe.layers.split import Selection
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.module_names import printed_name
from accelerate_kt.utils.weight_files import ADAPTER_FILES, ADAPTER_WEIGHTS, PICKLED, SAFE, TRAINED, fsdp_files

ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
_WRAPPED = re.compile(r"\.(orig_module|modules_to_save)\.")  # PEFT leaves the second in the names of resized embeddings
_TRAINED = [files.single for files in TRAINED.values()]
_STATE_FILES = (*fsdp_files("model"), *_TRAINED, SAFE.single, SAFE.index_file, PICKLED.single)


@dataclass(frozen=True)
class Source:
    """The weights in an adapter's or a checkpoint's folder, and what the folder says about them."""

    folder: Path
    tensors: Tensors  # under the names of a PEFT adapter's file, less their prefix
    adapter: dict[str, Any] | None  # PEFT's configuration
    base: str | None
    left_out: dict[str, int]  # digests of the base's weights
    is_as_stored: bool  # in the layout of the base's files, and not of the model
    chosen: dict[str, Selection]  # for the `tensors` that hold only some experts, and the base the others


def open_source(path: Path, adapter_name: str | None) -> Source:
    """Open an adapter, a checkpoint, or the latest checkpoint in a run's folder."""
    if not path.exists():
        raise ValueError(f"{path} does not exist. Give the folder of a checkpoint or an adapter.")
    folder = path if path.is_dir() else path.parent
    own = _present(folder, None, (*_STATE_FILES, *ADAPTER_FILES, fused_lora.FUSED))
    if path.suffix in (".safetensors", ".bin", ".pt") and path.is_file() and path not in own:
        raise ValueError(f"Export reads a folder's weights under their usual names, and not {path}. Give a folder.")
    latest = commit.latest_in(folder) or commit.latest_in(folder / "checkpoints")
    if not own:
        folder = latest or folder
    elif latest and latest.stat().st_mtime > max(file.stat().st_mtime for file in own):
        announce(f"Exporting the weights in {folder} itself. {latest} is newer: name it if you mean that one.")
    if folder != path:
        announce(f"Exporting {folder}.")
    contents = manifest.verify(folder)
    described, *others = (contents["models"] if contents else []) or [manifest.ModelEntry()]
    if others:
        announce(f"{folder} holds {len(others) + 1} models. Exporting the one that was prepared first.")
    state, left_out, chosen = _joined_state(folder, contents, described)
    tensors, adapter = _tensors_and_config(folder, contents, state, described.get("adapters") or {}, adapter_name)
    base = described.get("base") or (adapter or {}).get("base_model_name_or_path") or None
    # `save_pretrained` undoes Transformers' conversions, but not for a checkpoint that one process is to resume.
    is_model = all(path.name in (SAFE.single, SAFE.index_file) for path in _present(folder, contents, _STATE_FILES))
    is_resumable = contents is not None and contents["ranks"] == 1
    is_as_stored = is_model and not (is_resumable or adapter) and (folder / "config.json").exists()
    tensors = _without_quantized(tensors) if adapter else tensors
    return Source(folder, tensors, adapter, base, left_out, is_as_stored, chosen)


def _joined_state(
    folder: Path, contents: manifest.Manifest | None, described: manifest.ModelEntry
) -> tuple[Tensors, dict[str, int], dict[str, Selection]]:
    """Return a checkpoint's tensors and the digests of what it leaves out, both under the stock model's names.

    Chosen experts are joined with their frozen rest. Where that is left out, the third result says which they are.
    """
    fused_lora.require_exportable(folder)
    state = {} if (folder / fused_lora.FUSED).exists() else _state_in(folder, contents)
    left_out, chosen = dict(described.get("left_out", {})), {}
    for name, entry in described.get("chosen_experts", {}).items():
        selection = Selection(entry["experts"], entry["num_experts"], entry["in_columns"])
        left_out.pop(name, None)
        if entry["frozen"] in left_out:
            left_out[name] = left_out.pop(entry["frozen"])
        if (frozen := state.pop(entry["frozen"], None)) and name in state:
            state[name] = joined(selection, frozen.read, state[name])
        elif name in state:
            chosen[name] = selection
    return state, left_out, chosen


def joined(selection: Selection, read_frozen: Callable[[], Tensor], part: StoredTensor) -> StoredTensor:
    """Return the stack that `read_frozen` gives, with the selected experts taken from `part`."""

    def read() -> Tensor:
        return selection.copy_with(read_frozen(), part.read())

    return StoredTensor(selection.whole_shape(part.shape), part.dtype, functools.partial(_recently_read, read))


@functools.lru_cache(maxsize=2)  # a stack is read once for each of its experts' tensors in the base
def _recently_read(read: Callable[[], Tensor]) -> Tensor:
    return read()


def _tensors_and_config(
    folder: Path, contents: manifest.Manifest | None, state: Tensors, recorded: dict[str, Any], wanted: str | None
) -> tuple[Tensors, dict[str, Any] | None]:
    """Return the folder's tensors, and PEFT's configuration if they are an adapter's."""
    has_lora = any(".lora_" in key or key.startswith(PEFT_PREFIX) for key in state)
    # PEFT keeps the adapter `default` in the folder itself, and each other one in a folder of its name.
    adapter_folders = {path.parent.name: path.parent for path in sorted(folder.glob(f"*/{ADAPTER_CONFIG}"))}
    if _present(folder, contents, (*ADAPTER_FILES, fused_lora.FUSED)):
        adapter_folders["default"] = folder
        if state and not has_lora:
            announce(f"{folder} holds an adapter and a whole model. Exporting the adapter, on the base that is named.")
    elif state and not (has_lora or recorded or wanted):
        return _with_peft_names(state, "default", []), None
    if not (state or adapter_folders):
        raise ValueError(f"{folder} has no weights. Give a folder with one of {(ADAPTER_WEIGHTS, *_STATE_FILES)}.")
    in_state = {found[1] for key in state if (found := re.search(r"\.lora_(?:embedding_)?A\.(?!weight$)([^.]+)", key))}
    names = set(recorded) or in_state or set(adapter_folders) or ({"default"} if has_lora else set())
    # Without a record, the other folders may be no more than earlier exports.
    name = _choose_adapter(
        wanted or ("default" if "default" in names and not (recorded or in_state) else None), names, folder
    )
    adapter_folder = adapter_folders.get(name, folder if name == "default" or len(names) == 1 else folder / name)
    if name not in recorded and not (adapter_folder / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{folder} holds an adapter, but not its configuration. Write that with "
            f'`LoraConfig(...).save_pretrained("{adapter_folder}")`, with the settings that it was trained with.'
        )
    # A state has whatever trained beside the adapter, but it may have tied factors under one name alone.
    tensors = _adapter_in(adapter_folders[name]) if name in adapter_folders else {}
    tensors |= _with_peft_names(state, name, sorted(names - {name})) if has_lora else {}
    return tensors, recorded.get(name) or read_json(adapter_folder / ADAPTER_CONFIG)


def _state_in(folder: Path, contents: manifest.Manifest | None) -> Tensors:
    paths = _present(folder, contents, _STATE_FILES)
    if not contents and {path.name for path in paths} >= {*fsdp_files("model")}:
        raise ValueError(f"{folder} has both {paths[0].name} and {paths[1].name}. Move the outdated one away.")
    return tensors_in(paths[0]) if paths else {}


def _adapter_in(folder: Path) -> Tensors:
    files = _present(folder, None, ADAPTER_FILES)
    return _with_peft_names(mapped_tensors(files[0]), "default", []) if files else {}


def _present(folder: Path, contents: manifest.Manifest | None, names: tuple[str, ...]) -> list[Path]:
    """Return those of `names` that exist, except files of an earlier checkpoint that this one was saved over."""
    own = {name.partition("/")[0] for name in contents["files"]} if contents else set()
    present = [name for name in names if (folder / name).exists()]
    return [folder / name for name in present if name in own or not own & {*_STATE_FILES, *ADAPTER_FILES}]


def _choose_adapter(wanted: str | None, adapters: set[str], folder: Path) -> str:
    if wanted is None and len(adapters) == 1:
        return next(iter(adapters))
    if wanted is None or wanted not in adapters:
        remedy = f"Choose one of {sorted(adapters)} with --adapter." if adapters else "Leave --adapter out."
        raise ValueError(f"{folder} has {f'no adapter `{wanted}`' if wanted else 'several adapters'}. {remedy}")
    return wanted


def _with_peft_names(tensors: Tensors, adapter: str, others: list[str]) -> Tensors:
    """Keep the model's tensors and those of one adapter, under the names that PEFT's own file gives them."""

    def mention(names: list[str]) -> re.Pattern[str]:
        return re.compile(rf"(?:(\.lora_\w+)|\.modules_to_save)\.(?:{'|'.join(map(re.escape, names))})(?=\.|$)")

    own, foreign = mention([adapter]), mention(others)
    # Of a module that an adapter has its own copy of, the original is frozen.
    return {
        _WRAPPED.sub(".", own.sub(r"\1", printed_name(key)).removeprefix(PEFT_PREFIX)): stored
        for key, stored in tensors.items()
        if not (others and foreign.search(key)) and ".original_module." not in key
    }


def _without_quantized(tensors: Tensors) -> Tensors:
    """Drop quantized weights and their scales. They were frozen while the adapter trained, so the base has them."""
    marks = re.compile(r"(.+)(\.quant_state\.bitsandbytes__\w+|_scale_inv)")
    frozen = {found[1] for key in tensors if (found := marks.fullmatch(key))}
    extras = re.compile(r"(\.(nested_)?(absmax|quant_map)|\.quant_state\.\w+|_scale_inv)$")
    return {key: stored for key, stored in tensors.items() if extras.sub("", key) not in frozen}
