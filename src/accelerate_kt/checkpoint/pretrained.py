"""Saving a model with split or quantized experts as other libraries would, holding only a few layers at a time.

`save_pretrained` a few layers at a time. Of split experts, Transformers and PEFT would write one rank's part.
"""

import functools
import inspect
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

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
from accelerate_kt.moe.weights.storage import compact_storage, dequantized
from accelerate_kt.patching.checks import marker
from accelerate_kt.utils.module_names import parameters_by_name, printed_name
from accelerate_kt.utils.overriding import shadowed
from accelerate_kt.utils.weight_files import PICKLED, SAFE, ModelFiles
from accelerate_kt.watchdog.store_barrier import require_all_ranks

PART_BYTES = 2**27

Save = Callable[[str, dict[str, Any]], Any]


class _Alone(Ranks):
    """This process, which has the whole model, even if it belongs to a job."""

    def __init__(self) -> None:
        self.group, self.rank, self.size = None, 0, 1


def saving_ranks(model: nn.Module) -> Ranks:
    return expert_parallel_group() if has_split_experts(model) else _Alone()


def needs_decoding(entries: dict[str, Any]) -> bool:
    """Whether any is quantized or downcast. A writer would upcast those all at once, or for good."""
    return any(isinstance(value, Tensor) and compact_storage(value) for value in entries.values())


def saves_adapter(model: nn.Module) -> bool:
    inner = marker(model, "_orig_mod", model)
    return hasattr(type(inner), "get_base_model") or marker(inner, "_hf_peft_config_loaded", False)


def save_gathered(
    model: nn.Module, folder: Any, save: Save, files: ModelFiles | None = SAFE, shard_bytes: int = 0
) -> Any:
    """What `save_pretrained` writes: of a PEFT model, the adapter. Arguments are as for `save_in_parts`."""
    if not saves_adapter(model):
        return save_in_parts(model, folder, save, files, shard_bytes)
    frozen = [slot.parameter for slot in host_slots(model) if not (slot.is_adapter or slot.parameter.requires_grad)]
    return save_in_parts(model, folder, save, None, without=frozen)


def save_in_parts(
    model: nn.Module,
    folder: Any,
    save: Save,
    files: ModelFiles | None,
    shard_bytes: int = 0,
    without: Collection[Tensor] = (),
    state: dict[str, Any] | None = None,
) -> Any:
    """Collective. Rank 0 calls `save(folder, state)` for each part, and joins the `files` that it writes.

    Files are put together up to `shard_bytes`. Where their names are not known, there is one part. `state`
    stands for that of a model which is not split.
    """
    if is_split := has_split_experts(model):
        require_all_ranks("gather the model's weights")
    ranks, entries = saving_ranks(model), entries_of(model, without) if state is None else state
    parts = [entries] if files is None else _parts_of(model, entries)
    if ranks.broadcast(os.path.isfile(folder)):
        raise NotADirectoryError(f"{folder} is a file, so the model was not saved. Give a folder.")

    def save_part(part: dict[str, Any], path: Any) -> Any:
        whole = gathered(model, part) if is_split else _decoded(part)
        with ranks.failing_together():
            if ranks.rank == 0:
                with manifest.amending(path):
                    return save(os.fspath(path), whole)
        return None

    with ranks.failing_together():
        if ranks.rank == 0 and files is not None and files.variant is None:
            manifest.set_weights_aside(folder)
    if files is None or len(parts) == 1:
        return save_part(entries, folder)
    folder = Path(os.path.abspath(folder))
    draft = atomic.draft_of(folder)
    places = [draft, *(draft.parent / f".part-{index}" for index in range(1, len(parts)))]
    with ranks.failing_together():
        if ranks.rank == 0:
            shutil.rmtree(draft.parent, ignore_errors=True)
            atomic.make_draft(draft)
    for part, place in zip(parts, places, strict=True):
        save_part(part, place)
    with ranks.failing_together():
        if ranks.rank == 0:
            consolidate(places, files, shard_bytes)
            with manifest.amending(folder):  # loaders might prefer an earlier save's weights, so those go
                atomic.publish(draft, folder, [files.index_file, *(file.name for file in files.found_in(folder))])
    return None


def _decoded(entries: dict[str, Any]) -> dict[str, Any]:
    """Upstream removes tied names only from the kind of mapping that `state_dict` returns."""
    return OrderedDict((name, dequantized(v).detach() if isinstance(v, Tensor) else v) for name, v in entries.items())


def save_model(
    accelerator: Any, upstream: Callable[..., Any], model: nn.Module, folder: Any, *args: Any, **kwargs: Any
) -> None:
    """`Accelerator.save_model`, which stores a PEFT model's base too."""
    call = inspect.signature(upstream).bind(model, folder, *args, **kwargs)
    call.apply_defaults()

    def save(path: str, state: dict[str, Any]) -> None:
        with shadowed(accelerator, get_state_dict=lambda _: with_scales(state, model)):
            upstream(model, path, *args, **kwargs)

    files = SAFE if call.arguments["safe_serialization"] else PICKLED
    save_in_parts(model, folder, save, files, convert_file_size_to_int(call.arguments["max_shard_size"]))


def _bytes(parameter: Tensor) -> int:
    return parameter.numel() * parameter.itemsize


def _parts_of(model: nn.Module, entries: dict[str, Any]) -> list[dict[str, Any]]:
    """Whole layers, since a layer's weights may be converted together. The dense part goes with the first."""
    layers = [{slot.parameter for slot in layer.slots()} for layer in hosted_layers(model)]
    ranks = saving_ranks(model)  # a stack has its whole shape on every rank, and a listed expert on its owner
    shares = ranks.all_gather([sum(_bytes(p) for p in layer if ranks.rank == (owner_of(p) or 0)) for layer in layers])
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
    # Inner models too: `merge_and_unload` returns one.
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and hosted_layers(module):
            original = module.save_pretrained
            vars(module)["save_pretrained"] = functools.wraps(original)(functools.partial(_save, module, original))  # type: ignore[arg-type]


def _save(model: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    # Transformers names the argument, and PEFT takes it through **kwargs.
    arguments = call.arguments if "state_dict" in call.signature.parameters else call.arguments.setdefault("kwargs", {})
    given = arguments.get("state_dict")
    if given is not None and not any(isinstance(value, DTensor) for value in given.values()):
        return (
            original(*args, **kwargs) if expert_parallel_group().rank == 0 else None
        )  # gathered, so rank 0 may be alone
    folder_argument = next(iter(call.arguments))
    folder = call.arguments[folder_argument]

    def save(path: str, state: dict[str, Any]) -> Any:
        call.arguments[folder_argument] = path
        arguments["state_dict"] = state if given is None else {name: state[name] for name in given if name in state}
        try:
            return original(*call.args, **call.kwargs)
        finally:
            del arguments["state_dict"]  # before the next part is gathered

    shard_size = call.signature.parameters.get("max_shard_size")
    if shard_size is None:  # only Transformers' own files can be joined afterwards
        return save_gathered(model, folder, save, None)
    files = SAFE._replace(variant=arguments.get("variant"))
    if not arguments.get("push_to_hub"):
        return save_gathered(model, folder, save, files)

    def save_and_push_once(path: str, state: dict[str, Any]) -> None:
        save(path, state)
        arguments["push_to_hub"] = False  # the first part has made the repository and the model card

    # In as few files as Transformers would write. A single one that it pushed earlier would outrank new shards.
    shard_bytes = convert_file_size_to_int(arguments.get("max_shard_size", shard_size.default))
    with _uploading_afterwards(model, folder):
        return save_gathered(model, folder, save_and_push_once, files, shard_bytes)


def save_decoded(model: Any, original: Callable[..., Any], call: inspect.BoundArguments, state: dict[str, Any]) -> Any:
    """Write the files that Transformers would for `state`, which this process holds whole."""
    arguments = call.arguments
    folder, pushes = arguments["save_directory"], arguments.get("push_to_hub")

    def save(path: str, part: dict[str, Any]) -> None:
        arguments.update(save_directory=path, state_dict=part)
        original(*call.args, **call.kwargs)
        arguments.update(state_dict=None, push_to_hub=False)

    size = arguments.get("max_shard_size", call.signature.parameters["max_shard_size"].default)
    files = SAFE._replace(variant=arguments.get("variant"))
    with _uploading_afterwards(model, folder) if pushes else nullcontext():
        return save_in_parts(model, folder, save, files, convert_file_size_to_int(size), state=state)


@contextmanager
def _uploading_afterwards(model: Any, folder: Any) -> Iterator[None]:
    """Transformers uploads as soon as it has written a part. This sends the finished folder, in one commit."""
    earlier = model._get_files_timestamps(folder) if os.path.isdir(folder) else {}
    upload, uploads = model._upload_modified_files, []

    def postpone(part: str, repo_id: str, timestamps: Any, **options: Any) -> None:
        uploads.append(functools.partial(upload, folder, repo_id, earlier, **options))

    with shadowed(model, _upload_modified_files=postpone):
        yield
    with saving_ranks(model).failing_together():
        for postponed in uploads:
            postponed()
