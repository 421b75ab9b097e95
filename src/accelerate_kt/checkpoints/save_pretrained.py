"""`save_pretrained` a few layers at a time. Of split experts, Transformers and PEFT would write one rank's part."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from accelerate.utils import convert_file_size_to_int
from torch import nn
from torch.distributed.tensor import DTensor

from accelerate_kt.checkpoints.whole_model import save_gathered, save_in_parts, saving_ranks
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.overriding import shadowed
from accelerate_kt.weight_files import SAFE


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
        return original(*args, **kwargs) if host_ranks().rank == 0 else None  # gathered, so rank 0 may be alone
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
