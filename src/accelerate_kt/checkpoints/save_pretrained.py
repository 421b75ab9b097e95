"""`save_pretrained` for a model with split experts. Transformers and PEFT would write one rank's part."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from accelerate_kt.checkpoints.whole_model import save_gathered
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.experts.registry import hosted_layers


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

    def save(folder: str, state: dict[str, Any]) -> Any:
        call.arguments[folder_argument] = folder
        arguments["state_dict"] = state if given is None else {name: state[name] for name in given if name in state}
        try:
            return original(*call.args, **call.kwargs)
        finally:
            del arguments["state_dict"]  # before the next part is gathered

    # Only Transformers' own files can be joined afterwards, and only if they stay here under their usual names.
    at_once = any(map(arguments.get, ("push_to_hub", "variant"))) or "max_shard_size" not in call.signature.parameters
    return save_gathered(model, call.arguments[folder_argument], save, at_once)
