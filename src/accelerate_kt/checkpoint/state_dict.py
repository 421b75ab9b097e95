"""Saving, loading and gathering the state dicts of models, under stock names.

torch's own functions for this assume one device, and that every rank has a part of every tensor. Split experts and
rank-local parameters break both assumptions. Whatever takes a `Storage` is collective.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import fsdp2_canonicalize_names
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import DTensor

from accelerate_kt.bnb.find import is_quantized
from accelerate_kt.bnb.state_dict import is_scale_header, without_stray_scales
from accelerate_kt.checkpoint.storage import KeyPath, Spec, Storage, Target, unflatten
from accelerate_kt.distributed.groups import Ranks, expert_parallel_group
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.kt_kernel.rank_local import has_rank_local, is_rank_local
from accelerate_kt.moe.parallel.sharding import each_on_main, fill_from_main, local, owner_of
from accelerate_kt.moe.registry import has_split_experts, hosted_layers
from accelerate_kt.moe.trainable import named_splits, with_whole_stacks
from accelerate_kt.moe.weights.states import upcast
from accelerate_kt.moe.weights.storage import dequantized
from accelerate_kt.patches.instances import MODEL_LOAD_STATE_DICT, MODEL_STATE_DICT
from accelerate_kt.patching.patch import Original
from accelerate_kt.patching.upstream import release
from accelerate_kt.utils.module_names import checked_names, parameters_by_name, printed_name
from accelerate_kt.watchdog.store_barrier import require_all_ranks


def ranks_of(model: nn.Module) -> Ranks:
    """Return the ranks among which the model's state travels."""
    return expert_parallel_group() if has_split_experts(model) else Ranks()


def differs_by_rank(model: nn.Module) -> bool:
    """Return whether the model has split experts or rank-local parameters, which torch's functions would mix up."""
    return has_split_experts(model) or has_rank_local(model)


def frozen_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters without `requires_grad`."""
    return [parameter for parameter in model.parameters() if not parameter.requires_grad]


def entries_of(model: nn.Module, without: Collection[Tensor] = ()) -> dict[str, Any]:
    """Return the model's own tensors by their stock names, except for those in `without`."""
    left_out = {id(tensor) for tensor in without}
    entries = fsdp2_canonicalize_names(model.state_dict(keep_vars=True))
    return without_stray_scales({name: value for name, value in entries.items() if id(value) not in left_out})


def is_here(value: object) -> bool:
    """Return whether this rank stores the value, or a part of it. Of a rank-local tensor, rank 0's is stored."""
    return (0 if is_rank_local(value) else owner_of(value)) in (None, Ranks().rank)


def gathered(model: nn.Module, entries: dict[str, Any]) -> dict[str, Any]:
    """Gather the entries as the stock model's whole CPU tensors on rank 0. The other ranks get `{}`. Collective."""
    splits = named_splits(model)
    entries = entries | {frozen: split.frozen.parameter for frozen, (name, split) in splits.items() if name in entries}
    held = {name: value for name, value in entries.items() if is_here(value)}
    whole = {name: value for names, value in each_on_main(held, ranks_of(model)) for name in names}
    whole = with_whole_stacks(model, {name: whole[name] for name in entries if name in whole})
    return {name: dequantized(value) for name, value in whole.items()}


def save_model(storage: Storage, entries: dict[str, Any]) -> None:
    """Write a model's entries."""
    storage.write({name: value for name, value in entries.items() if is_here(value)})


def model_loader(
    storage: Storage,
    specs: dict[KeyPath, Spec | None],
    model: nn.Module,
    entries: dict[str, Any],
    optional: Collection[str] = (),
    hint: str = "",
) -> Callable[[], object]:
    """Check the entries against the stored `specs`, and return the function that loads them.

    `optional` entries may be missing; `hint` ends the error for any other. Frozen rank-local tensors keep their values.
    """
    saved = {path[0] for path in specs}
    found_once = {id(entries[name]) for name in saved if name in entries}  # safetensors has one name for a tied weight
    entries = {
        name: value
        for name, value in entries.items()
        if name in saved or not (name in optional or id(value) in found_once)
    }
    extra_state = {name for name, value in entries.items() if not isinstance(value, Tensor) or is_scale_header(name)}
    tensors = {
        name: value
        for name, value in entries.items()
        if name not in extra_state and (value.requires_grad or not is_rank_local(value))
    }
    with ranks_of(model).failing_together():
        for name, tensor in tensors.items():
            spec = specs.get((name,))
            if spec is None or (is_here(tensor) and spec.shape != tensor.shape):
                found = "is missing" if spec is None else f"is {tuple(spec.shape)}, not {tuple(tensor.shape)}"
                remedy = f"Load it into the model that it was saved from.{hint if spec is None else ''}"
                raise ValueError(f"In {storage.path}, `{name}` {found}. {remedy}")

    @torch.no_grad()
    def load() -> object:
        wanted = _with_changed_experts_upcast(storage, specs, model, tensors)
        targets = {(name,): Target(tensor.detach(), owner_of(tensor)) for name, tensor in wanted.items()}
        targets |= {path: Target(buffer_for(specs[path])) for path in specs if path[0] in extra_state}
        loaded = unflatten(storage.read(targets))
        # The tensors are in place by now. This hands modules their extra state, and runs their load hooks.
        return set_model_state_dict(model, loaded, options=StateDictOptions(strict=False))

    return load


def _with_changed_experts_upcast(
    storage: Storage, specs: dict[KeyPath, Spec | None], model: nn.Module, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Select the tensors to load into. Experts that differ are upcast first, so that loading does not round them.

    Frozen experts that have the saved values already stay as they are held, and are not loaded.
    """
    names = {id(tensor): name for name, tensor in tensors.items()}
    replaced: dict[int, Tensor | None] = {}
    for layer in hosted_layers(model):
        slots = {id(slot.parameter): slot for slot in layer.matrix_slots() if id(slot.parameter) in names}
        frozen = {(names[key],): slot.parameter for key, slot in slots.items() if not slot.parameter.requires_grad}
        same = _already_loaded(storage, specs, frozen, ranks_of(model)) if frozen else set()
        for key, slot in slots.items():
            if (names[key],) not in same:
                upcast(slot.parameter)
            replaced[key] = None if (names[key],) in same else slot.parameter
    wanted = {name: replaced.get(id(tensor), tensor) for name, tensor in tensors.items()}
    return {name: tensor for name, tensor in wanted.items() if tensor is not None}


def _already_loaded(
    storage: Storage, specs: Mapping[KeyPath, Any], weights: Mapping[KeyPath, Tensor], ranks: Ranks
) -> set[KeyPath]:
    """Return the paths of one layer's weights that equal the saved ones on every rank."""
    own = {path: dequantized(weight).detach() for path, weight in weights.items()}
    buffers = {path: torch.empty_like(own[path], dtype=specs[path].dtype) for path in own}
    saved = storage.read({path: Target(buffers[path], owner_of(weights[path])) for path in own})
    differing = ranks.all_gather([path for path in saved if not torch.equal(local(saved[path]), local(own[path]))])
    return set(weights).difference(*differing)


@torch.no_grad()
def load_from_main(
    upstream: Original,
    accelerator: Accelerator,
    model: nn.Module,
    whole: Mapping[str, Tensor],
    cpu_offload: bool,
    names: Iterable[str],
) -> nn.Module:
    """Load rank 0's `whole` state dict into a sharded model, except for rank-local parameters and `names`. Collective.

    Upstream's `fsdp2_load_full_state_dict` handles the sharded tensors, and from 1.16 on the unsharded ones too.
    """
    ranks = Ranks()
    with ranks.failing_together(alike=True):
        names = checked_names(model, names, "rank_local_parameter_names")
    ranks.require_same(names, "`rank_local_parameter_names`")
    entries = model.state_dict(keep_vars=True)
    own = {name for name, value in entries.items() if is_rank_local(value) or printed_name(name) in names}
    plain = [name for name in entries if name not in own and not isinstance(entries[name], DTensor)]
    plain = plain if release() < (1, 16) else []
    if not own and not plain:
        return upstream(accelerator, model, whole, cpu_offload)

    rest = {name: value for name, value in entries.items() if name not in own and name not in plain}
    values = {name: torch.empty_like(entries[name], device=accelerator.device) for name in plain}
    for name, value in values.items():
        fill_from_main(value, whole[name] if ranks.rank == 0 else None, None, ranks)
    load = functools.partial(model.load_state_dict, strict=False, assign=True)
    with (
        MODEL_STATE_DICT.during(model, lambda: rest),
        MODEL_LOAD_STATE_DICT.during(model, lambda state, assign: load(state | values)),
    ):
        return upstream(accelerator, model, whole, cpu_offload)


def buffer_for(spec: Spec | None, parameter: Tensor | None = None) -> Tensor | None:
    """Allocate a buffer for a stored tensor, sharded like `parameter` if it has that shape."""
    if spec is None:
        return None
    if parameter is not None and (spec.shape == parameter.shape or not is_here(parameter)):
        return torch.empty_like(parameter, dtype=spec.dtype)
    return torch.empty(spec.shape, dtype=spec.dtype, device="cpu")


def find_excluded(
    model: nn.Module, adapter_only: object, names: Iterable[str], is_collective: bool
) -> list[nn.Parameter]:
    """Validate a caller's `adapter_only` and `excluded_parameter_names`, and return the parameters so named."""
    with Ranks().failing_together(alike=True) if is_collective else nullcontext():
        if not isinstance(adapter_only, bool):
            raise TypeError(f"`adapter_only` must be True or False, not {adapter_only!r}.")
        names = checked_names(model, names, "excluded_parameter_names")
    if is_collective:
        Ranks().require_same((adapter_only, sorted(set(names))), "`adapter_only` and `excluded_parameter_names`")
        reshard(model)
    known = parameters_by_name(model)
    return [known[name] for name in names]


def get_state_dict(
    accelerator: Accelerator,
    upstream: Original,
    model: nn.Module,
    unwrap: bool,
    adapter_only: bool,
    names: Iterable[str],
) -> dict[str, Any]:
    """Run `Accelerator.get_state_dict` for split or quantized weights, or for a selection. Collective under FSDP2."""
    if has_split_experts(model):
        require_all_ranks("gather the model's weights")
    if accelerator.distributed_type in ("DEEPSPEED", "FSDP") and not accelerator.is_fsdp2 and (adapter_only or names):
        raise NotImplementedError("`adapter_only` and `excluded_parameter_names` need FSDP2, not DeepSpeed or FSDP1.")
    inner = accelerator.unwrap_model(model) if unwrap and not accelerator.is_fsdp2 else model
    excluded = find_excluded(inner, adapter_only, names, accelerator.is_fsdp2)
    if not (adapter_only or excluded or differs_by_rank(model) or is_quantized(model)):
        return upstream(accelerator, model, unwrap)
    # An adapter includes its factors on the experts that were not chosen.
    unchosen = {slot.parameter for layer in hosted_layers(inner) for slot in layer.unchosen if slot.is_adapter}
    frozen = [parameter for parameter in frozen_parameters(inner) if adapter_only and parameter not in unchosen]
    entries = entries_of(inner, without=[*excluded, *frozen])
    if adapter_only or (excluded and not accelerator.is_fsdp2):
        entries = {name: value for name, value in entries.items() if isinstance(value, nn.Parameter)}
    if accelerator.is_fsdp2:
        return gathered(model, entries)
    return {name: value.detach() for name, value in with_whole_stacks(model, entries).items()}
