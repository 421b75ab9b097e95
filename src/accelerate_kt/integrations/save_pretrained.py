"""`save_pretrained` for a model with split experts. Transformers and PEFT would write one rank's part."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from accelerate_kt.experts.attach import host_slots
from accelerate_kt.experts.ranks import host_ranks
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.fsdp2.arrival import require_all_ranks
from accelerate_kt.fsdp2.state import entries_of, gathered


def gather_before_saving(model: nn.Module) -> None:
    # Inner models too: `merge_and_unload` returns one.
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and hosted_layers(module):
            original = module.save_pretrained
            vars(module)["save_pretrained"] = functools.wraps(original)(functools.partial(_save, module, original))  # type: ignore[arg-type]


def state_to_save(model: nn.Module) -> dict[str, Any]:
    """What `save_pretrained` needs, on rank 0. An adapter needs none of the frozen experts. Collective."""
    inner = getattr(model, "_orig_mod", model)
    saves_adapter = hasattr(type(inner), "get_base_model") or getattr(inner, "_hf_peft_config_loaded", False)
    frozen = [slot.parameter for slot in host_slots(model) if not (slot.is_adapter or slot.parameter.requires_grad)]
    require_all_ranks("gather the model's weights")
    return gathered(model, entries_of(model, without=frozen if saves_adapter else ()))


def _save(model: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    ranks = host_ranks()
    call = inspect.signature(original).bind(*args, **kwargs)
    # Transformers names the argument, and PEFT takes it through **kwargs.
    arguments = call.arguments if "state_dict" in call.signature.parameters else call.arguments.setdefault("kwargs", {})
    given = arguments.get("state_dict")
    if given is not None and not any(isinstance(value, DTensor) for value in given.values()):
        return original(*args, **kwargs) if ranks.rank == 0 else None  # gathered already, so rank 0 may be alone
    state = state_to_save(model)
    arguments["state_dict"] = state if given is None else _replace_shards(given, state)
    with ranks.failing_together():
        result = original(*call.args, **call.kwargs) if ranks.rank == 0 else None
    return result


def _replace_shards(given: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    return {name: whole[name] for name in given if name in whole}
