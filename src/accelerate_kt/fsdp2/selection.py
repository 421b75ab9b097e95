"""Which entries of a model `get_state_dict` and the FSDP save and load functions mean, and who handles them."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from accelerate.utils import is_peft_model
from torch import nn

from accelerate_kt.experts.registry import has_split_experts, kernel_wrappers
from accelerate_kt.fsdp2 import state
from accelerate_kt.fsdp2.arrival import require_all_ranks
from accelerate_kt.fsdp2.backports import loses_adapter_shards
from accelerate_kt.fsdp2.optimizer import parameters_of, reshard
from accelerate_kt.fsdp2.rank_local import has_rank_local, is_rank_local
from accelerate_kt.fsdp2.storage import FullFile
from accelerate_kt.names import checked_names, parameters_by_name
from accelerate_kt.patching.upstream import release
from accelerate_kt.ranks import Ranks

Original = Callable[..., Any]


def _needs_our_layout(model: nn.Module) -> bool:
    return has_split_experts(model) or has_rank_local(model)


def _excluded(model: nn.Module, adapter_only: Any, names: Iterable[str], is_collective: bool) -> list[nn.Parameter]:
    with Ranks().failing_together(alike=True) if is_collective else nullcontext():
        if not isinstance(adapter_only, bool):
            raise TypeError(f"`adapter_only` must be True or False, not {adapter_only!r}.")
        names = checked_names(model, names, "excluded_parameter_names")
    if is_collective:
        Ranks().require_same((adapter_only, sorted(set(names))), "`adapter_only` and `excluded_parameter_names`")
        reshard(model)
    known = parameters_by_name(model)
    return [known[name] for name in names]


def _frozen(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if not parameter.requires_grad]


def get_state_dict(
    accelerator: Any, upstream: Original, model: nn.Module, unwrap: bool, adapter_only: Any, names: Iterable[str]
) -> Any:
    if has_split_experts(model):
        require_all_ranks("gather the model's weights")
    if accelerator.distributed_type in ("DEEPSPEED", "FSDP") and not accelerator.is_fsdp2 and (adapter_only or names):
        raise NotImplementedError("`adapter_only` and `excluded_parameter_names` need FSDP2, not DeepSpeed or FSDP1.")
    inner = accelerator.unwrap_model(model) if unwrap and not accelerator.is_fsdp2 else model
    excluded = _excluded(inner, adapter_only, names, accelerator.is_fsdp2)
    if not (adapter_only or excluded or _needs_our_layout(model)):
        return upstream(accelerator, model, unwrap)
    entries = state.entries_of(inner, without=[*excluded, *(_frozen(inner) if adapter_only else ())])
    if adapter_only or not accelerator.is_fsdp2:
        entries = {name: value for name, value in entries.items() if isinstance(value, nn.Parameter)}
    if accelerator.is_fsdp2:
        return state.gathered(model, entries)
    return {name: value.detach() for name, value in entries.items()}


def _storage(kind: str, given: dict[str, Any]) -> state.Storage:
    folder, index = given.get("output_dir") or given["input_dir"], given.get(f"{kind}_index", 0)
    return state.storage_for(kind, given["model"], given["fsdp_plugin"], folder, index, given.get("use_dcp", True))


def _exclusions(given: dict[str, Any], names: Iterable[str], action: str) -> list[nn.Parameter]:
    if given["fsdp_plugin"].fsdp_version != 2:
        if given.get("adapter_only") and names:
            raise NotImplementedError("`excluded_parameter_names` needs FSDP2. Set `fsdp_version` to 2.")
        return []
    if action == "save" and has_split_experts(given["model"]):
        require_all_ranks("save a checkpoint")
    adapter_only = bool(given.get("adapter_only"))
    return _excluded(given["model"], adapter_only, names if adapter_only else (), is_collective=True)


def _uses_kt(given: dict[str, Any]) -> bool:
    return given["fsdp_plugin"].fsdp_version == 2 and given["accelerator"].state.kt_config is not None


def save_model(upstream: Callable[[], Any], given: dict[str, Any], names: Iterable[str]) -> Any:
    """`given` holds upstream's arguments by name."""
    model, adapter_only, excluded = given["model"], given.get("adapter_only"), _exclusions(given, names, "save")
    is_adapter = adapter_only and is_peft_model(model)
    if adapter_only and (_uses_kt(given) or any(parameter.requires_grad for parameter in excluded)):
        # Training can change buffers, so they go in too, but for kt-kernel's stack, which expects parameters alone.
        without = [*excluded, *_frozen(model), *(model.buffers() if kernel_wrappers(model) or excluded else ())]
    elif is_adapter and loses_adapter_shards(given["fsdp_plugin"], model):
        without = _frozen(model)
    elif _needs_our_layout(model) and not is_adapter:
        without = excluded
    else:
        _require_nothing_rank_local(model.parameters())
        return upstream()
    entries = state.entries_of(model, without)
    _require_nothing_rank_local(entries.values())
    return state.save_model(_storage("model", given), entries)


def load_model(upstream: Callable[[], Any], given: dict[str, Any], names: Iterable[str]) -> Any:
    model, excluded = given["model"], _exclusions(given, names, "load")
    is_ours = _needs_our_layout(model)
    if given["fsdp_plugin"].fsdp_version != 2 or not (is_ours or given.get("adapter_only")):
        return upstream()
    if not (is_ours or given.get("use_dcp", True)):
        return upstream()
    storage, entries = _storage("model", given), state.entries_of(model, excluded)
    _require_nothing_rank_local(entries.values())
    specs = storage.open()
    saved = {path[0] for path in specs}
    if given.get("adapter_only"):
        trained = {name for name, value in entries.items() if getattr(value, "requires_grad", False)}
        is_selection = trained <= saved and not entries.keys() <= saved and not _is_upstreams(storage, model)
        if is_peft_model(model) and not trained <= saved and _peft_keys(model) <= saved:
            return upstream()  # under PEFT's own keys, as upstream saves shards
        if not (is_ours or _uses_kt(given) or excluded or is_selection):
            return upstream()
        _require_trainable_set(storage, model, saved, trained)
        entries = {name: value for name, value in entries.items() if name in saved}
    return state.load_model(storage, specs, model, entries)


def _is_upstreams(storage: state.Storage, model: nn.Module) -> bool:
    """Whether upstream too saves the trainable parameters under the model's names."""
    return isinstance(storage, FullFile) and is_peft_model(model) and release() >= (1, 15)


def _peft_keys(model: Any) -> set[str]:
    from peft import get_peft_model_state_dict

    return set(get_peft_model_state_dict(model, adapter_name=model.active_adapter))


def _require_trainable_set(storage: state.Storage, model: nn.Module, saved: set[str], trained: set[str]) -> None:
    """Beside that, buffers may have been saved, and so may the whole model."""
    entries = state.entries_of(model)
    parameters = {name for name, value in entries.items() if isinstance(value, nn.Parameter)}
    surplus = (saved - entries.keys()) | (set() if parameters <= saved else (saved & parameters) - trained)
    if missing := trained - saved or surplus:
        raise RuntimeError(
            f"The keys in {storage.path} differ from the model's trainable parameters: `{min(missing)}` is "
            f"{'missing' if trained - saved else 'unexpected'}. Set the model up as it was when it was saved."
        )


def _require_nothing_rank_local(values: Iterable[Any]) -> None:
    if any(is_rank_local(value) and value.requires_grad for value in values):
        raise NotImplementedError(
            "A trainable rank-local parameter differs by rank, but a checkpoint holds one copy of it. Pass "
            "`adapter_only=True` with its name in `excluded_parameter_names`, and save it yourself on each rank."
        )


def handle_optimizer(upstream: Callable[[], Any], given: dict[str, Any], action: Callable[..., None]) -> Any:
    model, optimizer = given["model"], given["optimizer"]
    if given["fsdp_plugin"].fsdp_version == 2:
        reshard(model)
        shared = {parameter for each in (model, *given["accelerator"]._models) for parameter in each.parameters()}
        with Ranks().failing_together():
            if any(p not in shared or (is_rank_local(p) and p.requires_grad) for p in parameters_of(optimizer)):
                raise NotImplementedError(
                    "This optimizer holds rank-local tensors, but an FSDP checkpoint has one state for all ranks. "
                    "Save and load `optimizer.state_dict()` yourself on each rank."
                )
    return action(_storage("optimizer", given), model, optimizer) if _needs_our_layout(model) else upstream()
