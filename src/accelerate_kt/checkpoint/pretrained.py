"""`save_pretrained` and `save_model` for split or quantized experts, holding only a few layers at a time.

Transformers, PEFT or Accelerate still write the files. Left alone, they would write one rank's part of split experts,
and dequantize all the others at once.
"""

import functools
import inspect
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from accelerate.utils import convert_file_size_to_int
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.bnb.state_dict import with_scales
from accelerate_kt.checkpoint import atomic, manifest
from accelerate_kt.checkpoint.consolidate import consolidate
from accelerate_kt.checkpoint.state_dict import entries_of, gathered
from accelerate_kt.distributed.groups import Ranks, expert_parallel_group
from accelerate_kt.moe.attach import host_slots
from accelerate_kt.moe.parallel.sharding import owner_of
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.moe.trainable import with_whole_stacks
from accelerate_kt.moe.weights.storage import compact_storage, dequantized
from accelerate_kt.patches.instances import GET_STATE_DICT, SAVE_PRETRAINED, UPLOAD_MODIFIED_FILES
from accelerate_kt.patching.checks import marker
from accelerate_kt.patching.patch import Original
from accelerate_kt.utils.module_names import parameters_by_name, printed_name
from accelerate_kt.utils.paths import StrPath
from accelerate_kt.utils.weight_files import PICKLED, SAFE, ModelFiles
from accelerate_kt.watchdog.store_barrier import require_all_ranks

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PART_BYTES = 2**27  # of experts in one part, unless a single layer has more

Save = Callable[[str, dict[str, Any]], object]  # writes a state dict into a folder


class _Alone(Ranks):
    """A group of this process alone, for a model that it holds whole although it belongs to a job."""

    def __init__(self) -> None:
        self.group, self.rank, self.size = None, 0, 1


def _saving_ranks(model: nn.Module) -> Ranks:
    return expert_parallel_group() if has_split_experts(model) else _Alone()


def needs_dequantizing(entries: dict[str, Any]) -> bool:
    """Return whether any entry is quantized or downcast. A stock writer would upcast all at once, or for good."""
    return any(isinstance(value, Tensor) and compact_storage(value) for value in entries.values())


def saves_adapter(model: nn.Module) -> bool:
    """Return whether the model's `save_pretrained` writes a PEFT adapter, and not the whole model."""
    inner = marker(model, "_orig_mod", model)
    return hasattr(type(inner), "get_base_model") or marker(inner, "_hf_peft_config_loaded", False)


def save_gathered(
    model: nn.Module, folder: StrPath, save: Save, files: ModelFiles | None = SAFE, shard_bytes: int = 0
) -> object:
    """Gather and save the model, or only the adapter of a PEFT model. Arguments are as for `_save_in_parts`."""
    if not saves_adapter(model):
        return _save_in_parts(model, folder, save, files, shard_bytes)
    frozen = [slot.parameter for slot in host_slots(model) if not (slot.is_adapter or slot.parameter.requires_grad)]
    return _save_in_parts(model, folder, save, None, without=frozen)


def _save_in_parts(
    model: nn.Module,
    folder: StrPath,
    save: Save,
    files: ModelFiles | None,
    shard_bytes: int = 0,
    without: Collection[Tensor] = (),
    state: dict[str, Any] | None = None,
) -> object:
    """Save a model a few layers at a time, with `save` on rank 0, and consolidate the parts. Collective.

    `files` names what `save` writes. If that is unknown (None), there is one part. Files are merged up to
    `shard_bytes`. `state` replaces the state dict of a model that is not split.
    """
    if is_split := has_split_experts(model):
        require_all_ranks("gather the model's weights")
    ranks, entries = _saving_ranks(model), entries_of(model, without) if state is None else state
    if state is None and not is_split:
        entries = with_whole_stacks(model, entries)
    parts = [entries] if files is None else _parts_of(model, entries)
    if ranks.broadcast(os.path.isfile(folder)):
        raise NotADirectoryError(f"{folder} is a file, so the model was not saved. Give a folder.")

    is_whole_model = files is not None and files.variant is None

    def save_part(part: dict[str, Any], path: StrPath) -> object:
        whole = gathered(model, part) if is_split else _dequantized(part)
        with ranks.failing_together():
            if ranks.rank == 0:
                with manifest.amending(path, is_whole_model):
                    return save(os.fspath(path), whole)
        return None

    if files is None or len(parts) == 1:
        return save_part(entries, folder)
    folder = Path(os.path.abspath(folder))
    draft = atomic.draft_of(folder)
    part_folders = [draft, *(draft.parent / f".part-{index}" for index in range(1, len(parts)))]
    with ranks.failing_together():
        if ranks.rank == 0:
            shutil.rmtree(draft.parent, ignore_errors=True)
            atomic.make_draft(draft)
    for part, part_folder in zip(parts, part_folders, strict=True):
        save_part(part, part_folder)
    with ranks.failing_together():
        if ranks.rank == 0:
            consolidate(part_folders, files, shard_bytes)
            with manifest.amending(folder, is_whole_model):
                # Loaders might prefer an earlier save's weights, so those go.
                atomic.publish(draft, folder, [files.index_file, *(file.name for file in files.found_in(folder))])
    return None


def _dequantized(entries: dict[str, Any]) -> dict[str, Any]:
    """Dequantize the entries, into an `OrderedDict`, since upstream removes tied names from no other mapping."""
    return OrderedDict((name, dequantized(v).detach() if isinstance(v, Tensor) else v) for name, v in entries.items())


def save_model(
    accelerator: Accelerator, upstream: Original, model: nn.Module, folder: StrPath, *args: Any, **kwargs: Any
) -> None:
    """Run `Accelerator.save_model` a few layers at a time. It stores a PEFT model's base too. Collective."""
    call = inspect.signature(upstream).bind(model, folder, *args, **kwargs)
    call.apply_defaults()

    def save(path: str, state: dict[str, Any]) -> None:
        with GET_STATE_DICT.during(accelerator, lambda _: with_scales(state, model)):
            upstream(model, path, *args, **kwargs)

    files = SAFE if call.arguments["safe_serialization"] else PICKLED
    _save_in_parts(model, folder, save, files, convert_file_size_to_int(call.arguments["max_shard_size"]))


def _parts_of(model: nn.Module, entries: dict[str, Any]) -> list[dict[str, Any]]:
    """Split the entries into parts of whole layers, whose weights may be converted together. Dense ones go first."""
    layers = [{slot.parameter for slot in layer.slots()} for layer in hosted_layers(model)]
    ranks = _saving_ranks(model)
    # Count each weight once: grouped experts have their whole shape on every rank, a ModuleList expert on its owner.
    counted = [[p for p in layer if ranks.rank == (owner_of(p) or 0)] for layer in layers]
    shares = ranks.all_gather([sum(p.numel() * p.itemsize for p in layer) for layer in counted])
    part_of: dict[Tensor, int] = {}
    last = filled = 0
    for layer, size in zip(layers, map(sum, zip(*shares, strict=True)), strict=True):
        if filled and filled + size > PART_BYTES:
            last, filled = last + 1, 0
        filled += size
        part_of |= dict.fromkeys(layer, last)
    numbers = {name: part_of.get(parameter, 0) for name, parameter in parameters_by_name(model).items()}
    parts: dict[int, dict[str, Any]] = {}
    for name, value in entries.items():
        parts.setdefault(numbers.get(printed_name(name), 0), {})[name] = value
    return list(parts.values())


def gather_before_saving(model: nn.Module) -> None:
    """Make `save_pretrained` gather split experts, on the model and on inner ones, as `merge_and_unload` returns."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and hosted_layers(module):
            original = getattr(module, SAVE_PRETRAINED.name)
            gathering = functools.partial(_save_pretrained, module, original)
            SAVE_PRETRAINED.install(module, functools.wraps(original)(gathering))


def _save_pretrained(model: nn.Module, original: Original, *args: Any, **kwargs: Any) -> object:
    call = inspect.signature(original).bind(*args, **kwargs)
    # Transformers names the argument, and PEFT takes it through **kwargs.
    arguments = call.arguments if "state_dict" in call.signature.parameters else call.arguments.setdefault("kwargs", {})
    given = arguments.get("state_dict")
    if given is not None and not any(isinstance(value, DTensor) for value in given.values()):
        # The caller has gathered it, so rank 0 may be the only one here.
        return original(*args, **kwargs) if expert_parallel_group().rank == 0 else None
    folder_argument = next(iter(call.arguments))
    folder = call.arguments[folder_argument]

    def save(path: str, state: dict[str, Any]) -> object:
        call.arguments[folder_argument] = path
        arguments["state_dict"] = state if given is None else {name: state[name] for name in given if name in state}
        try:
            return original(*call.args, **call.kwargs)
        finally:
            del arguments["state_dict"]  # before the next part is gathered

    shard_size = call.signature.parameters.get("max_shard_size")
    if shard_size is None:  # only Transformers' own files can be consolidated
        return save_gathered(model, folder, save, None)
    files = SAFE._replace(variant=arguments.get("variant"))
    if not arguments.get("push_to_hub"):
        return save_gathered(model, folder, save, files)

    def save_and_push_once(path: str, state: dict[str, Any]) -> None:
        save(path, state)
        arguments["push_to_hub"] = False  # the first part has made the repository and the model card

    # In as few files as Transformers would write. A single one that it pushed earlier would outrank new shards.
    shard_bytes = convert_file_size_to_int(arguments.get("max_shard_size", shard_size.default))
    with _uploading_afterward(model, folder):
        return save_gathered(model, folder, save_and_push_once, files, shard_bytes)


def save_dequantized(
    model: "PreTrainedModel", original: Original, call: inspect.BoundArguments, state: dict[str, Any]
) -> object:
    """Run `save_pretrained` on a `state` that this process holds whole, dequantizing a few layers at a time."""
    arguments = call.arguments
    folder, pushes = arguments["save_directory"], arguments.get("push_to_hub")

    def save(path: str, part: dict[str, Any]) -> None:
        arguments.update(save_directory=path, state_dict=part)
        original(*call.args, **call.kwargs)
        arguments.update(state_dict=None, push_to_hub=False)

    size = arguments.get("max_shard_size", call.signature.parameters["max_shard_size"].default)
    files = SAFE._replace(variant=arguments.get("variant"))
    with _uploading_afterward(model, folder) if pushes else nullcontext():
        return _save_in_parts(model, folder, save, files, convert_file_size_to_int(size), state=state)


@contextmanager
def _uploading_afterward(model: nn.Module, folder: StrPath) -> Iterator[None]:
    """Upload the finished folder in one commit. Transformers would upload as soon as it has written a part."""
    pushing: Any = model  # a `PreTrainedModel`, or a PEFT model that forwards to one
    earlier = pushing._get_files_timestamps(folder) if os.path.isdir(folder) else {}
    upload, uploads = pushing._upload_modified_files, []

    def postpone(part: str, repo_id: str, timestamps: object, **options: Any) -> None:
        uploads.append(functools.partial(upload, folder, repo_id, earlier, **options))

    with UPLOAD_MODIFIED_FILES.during(model, postpone):
        yield
    with _saving_ranks(model).failing_together():
        for postponed in uploads:
            postponed()
