"""Which of a model's entries `adapter_only` and `excluded_parameter_names` select."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from torch import nn

from accelerate_kt.experts.registry import has_split_experts
from accelerate_kt.fsdp2 import state
from accelerate_kt.fsdp2.arrival import require_all_ranks
from accelerate_kt.fsdp2.rank_local import has_rank_local
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.names import checked_names, parameters_by_name
from accelerate_kt.quantized.find import is_quantised
from accelerate_kt.ranks import Ranks


def differs_by_rank(model: nn.Module) -> bool:
    """Whether it has tensors that torch's state-dict functions would mix up."""
    return has_split_experts(model) or has_rank_local(model)


def find_excluded(model: nn.Module, adapter_only: Any, names: Iterable[str], is_collective: bool) -> list[nn.Parameter]:
    with Ranks().failing_together(alike=True) if is_collective else nullcontext():
        if not isinstance(adapter_only, bool):
            raise TypeError(f"`adapter_only` must be True or False, not {adapter_only!r}.")
        names = checked_names(model, names, "excluded_parameter_names")
    if is_collective:
        Ranks().require_same((adapter_only, sorted(set(names))), "`adapter_only` and `excluded_parameter_names`")
        reshard(model)
    known = parameters_by_name(model)
    return [known[name] for name in names]


def frozen(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if not parameter.requires_grad]


def get_state_dict(
    accelerator: Any,
    upstream: Callable[..., Any],
    model: nn.Module,
    unwrap: bool,
    adapter_only: Any,
    names: Iterable[str],
) -> Any:
    if has_split_experts(model):
        require_all_ranks("gather the model's weights")
    if accelerator.distributed_type in ("DEEPSPEED", "FSDP") and not accelerator.is_fsdp2 and (adapter_only or names):
        raise NotImplementedError("`adapter_only` and `excluded_parameter_names` need FSDP2, not DeepSpeed or FSDP1.")
    inner = accelerator.unwrap_model(model) if unwrap and not accelerator.is_fsdp2 else model
    excluded = find_excluded(inner, adapter_only, names, accelerator.is_fsdp2)
    if not (adapter_only or excluded or differs_by_rank(model) or is_quantised(model)):
        return upstream(accelerator, model, unwrap)
    entries = state.entries_of(inner, without=[*excluded, *(frozen(inner) if adapter_only else ())])
    if adapter_only or (excluded and not accelerator.is_fsdp2):
        entries = {name: value for name, value in entries.items() if isinstance(value, nn.Parameter)}
    if accelerator.is_fsdp2:
        return state.gathered(model, entries)
    return {name: value.detach() for name, value in entries.items()}
