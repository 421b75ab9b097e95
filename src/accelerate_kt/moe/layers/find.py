"""Finds a model's routed experts by their structure."""

import inspect
import re
from collections import defaultdict

from torch import nn

from accelerate_kt.moe.layers.base import ExpertLayer
from accelerate_kt.moe.layers.grouped import GroupedExperts
from accelerate_kt.moe.layers.llama4 import Llama4Experts, llama4_block
from accelerate_kt.moe.layers.lora import is_param_wrapper
from accelerate_kt.moe.layers.module_list import ModuleListExperts
from accelerate_kt.moe.layers.probe import up_name
from accelerate_kt.utils.module_names import every_path, nearest_names, plain_name

_SHAPES = (
    "The engine runs (1) a module with 3-D `gate_up_proj` (or `up_proj`) and `down_proj` parameters that is called "
    "with (hidden_states, top_k_index, top_k_weights), and (2) an `nn.ModuleList` of MLPs."
)


def find_layers(model: nn.Module, pattern: str | None, probes_all: bool = True) -> list[ExpertLayer]:
    """Return the model's expert layers, or those whose names match `pattern`. The model is not changed.

    Grouped experts that the engine would get wrong are refused. `probes_all=False` tries the first only.
    """
    wrappers = lora_wrappers(model)
    layers: list[ExpertLayer] = []
    for path, module in model.named_modules():
        name = plain_name(path)
        if pattern is not None and (not re.fullmatch(pattern, name) or is_param_wrapper(module)):
            continue
        block = model.get_submodule(path.rpartition(".")[0])
        if (up := up_name(module)) and _takes(module, 3):
            layers.append(GroupedExperts(name, module, up, wrappers[module]))
        elif up and (llama4 := llama4_block(model, module)):
            layers.append(Llama4Experts(name, module, up, wrappers[module], llama4))
        elif _looks_routed(name, module, block) if pattern is None else _is_list_of_networks(module):
            layers.append(ModuleListExperts(name, module, block))
        elif pattern is not None:
            raise ValueError(
                f"`kt_expert_modules` matches `{name}` ({type(module).__name__}), which the expert engine cannot run. "
                f"{_SHAPES} Make the pattern match only such modules."
            )
    for layer in layers if probes_all else layers[:1]:
        if isinstance(layer, GroupedExperts):
            layer.formula = layer.find_formula()
    _require_unshared(model, layers)
    return layers


def lora_wrappers(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """Return PEFT's LoRA wrappers of single parameters, by the module that has those parameters."""
    wrappers = defaultdict(list)
    for module in model.modules():
        if is_param_wrapper(module):
            wrappers[module.get_base_layer()].append(module)  # type: ignore[operator]
    return wrappers


def no_experts_error(model: nn.Module, pattern: str | None) -> ValueError:
    """Return the error for a model in which `find_layers` found nothing."""
    if pattern is not None:
        nearest = nearest_names(pattern, every_path(model))
        return ValueError(
            f"`kt_expert_modules` is `{pattern}`, which matches no module's whole name. The nearest are {nearest}."
        )
    suspects = sorted({type(m).__name__ for m in model.modules() if "expert" in type(m).__name__.lower()})
    found = f" It has {', '.join(suspects)}, of another shape." if suspects else ""
    return ValueError(
        f"KT is on, but no routed experts were found in {type(model).__name__}.{found} {_SHAPES} If your model has "
        "such a list, name it in `kt_expert_modules`. Otherwise, switch KT off for this model."
    )


def _takes(module: nn.Module, count: int) -> bool:
    try:
        inspect.signature(module.forward).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _is_list_of_networks(module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    members = list(module.children())
    return len(members) == len(module) > 0 and all(_takes(m, 1) and any(True for _ in m.parameters()) for m in members)


def _looks_routed(name: str, experts: nn.Module, block: nn.Module) -> bool:
    """Tell experts from other lists, such as a model's layers: by name, or by a router with one output for each."""
    members = list(experts.children())
    if len(members) < 2 or not _is_list_of_networks(experts) or any(map(_holds_experts, members)):
        return False
    own_name = name.rpartition(".")[2].lower()
    if "expert" in own_name:
        return "shared" not in own_name
    linears = [[part for part in member.modules() if isinstance(part, nn.Linear)] for member in members]
    in_linears = {id(p) for parts in linears for part in parts for p in part.parameters()}
    if min(map(len, linears)) < 2 or any(id(p) not in in_linears for p in experts.parameters()):
        return False
    router_shape = (len(members), linears[0][0].in_features)
    return any(p.shape == router_shape and id(p) not in in_linears for p in block.parameters())


def _holds_experts(module: nn.Module) -> bool:
    children = module.named_children()
    return bool(up_name(module)) or any(
        _looks_routed(n, child, module) or _holds_experts(child) for n, child in children
    )


def _require_unshared(model: nn.Module, layers: list[ExpertLayer]) -> None:
    """Raise if an expert's parameter is tied to one that would live elsewhere. Layers may share all their experts."""
    places = {(slot.module, slot.name): (layer.num_experts, slot.expert) for layer in layers for slot in layer.slots()}
    first_seen: dict[nn.Parameter, tuple[str, object]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for key, parameter in module.named_parameters(recurse=False):
            name, place = f"{plain_name(path)}.{key}", places.get((module, key))
            other_name, other_place = first_seen.setdefault(parameter, (name, place))
            if place != other_place:
                raise ValueError(
                    f"`{name}` and `{other_name}` are one parameter, but an expert's parameter can belong only to "
                    "that expert. Give each its own copy."
                )
