"""FSDP plans: which modules become units of their own, and which of those keep their full weights after forward."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from accelerate import FullyShardedDataParallelPlugin
from torch import nn

from accelerate_kt.fsdp2.settings import FREE, KEEP, read_plan
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.module_names import every_path, nearest_names, plain_name, printed_name, spellings
from accelerate_kt.utils.record import record_of


class Unit(NamedTuple):
    """Modules that FSDP2 gathers together."""

    modules: list[nn.Module]
    keeps_full_weight: bool  # from the forward pass to the backward pass


def plan_for(plugin: FullyShardedDataParallelPlugin, model: nn.Module) -> dict[str, str] | None:
    """Return the user's plan, or else the model's own if the user chose no wrap policy."""
    if given := read_plan(plugin.fsdp_plan):
        return given
    if plugin.auto_wrap_policy is not None or record_of(plugin).get("chose_no_wrap", False):
        return None
    return own_plan(model)


def own_plan(model: nn.Module) -> dict[str, str] | None:
    """Return the model's `fsdp_plan`, or else the per-layer entries of the plans of the models inside it.

    An outer model, such as a reward model, may read an inner one's embedding or head without calling it. So those stay
    in the root unit, which is gathered throughout.
    """
    plan: dict[str, str] = {}
    covered: set[nn.Module] = set()
    for path, module in model.named_modules():
        # Not `getattr` alone: wrappers pass on the attributes of what they wrap.
        if module not in covered and ("fsdp_plan" in vars(module) or hasattr(type(module), "fsdp_plan")):
            entries, prefix = read_plan(module.fsdp_plan) or {}, plain_name(path)
            plan |= {f"{prefix}.{key}": style for key, style in entries.items() if "*" in key} if prefix else entries
            covered.update(module.modules())
    return plan or None


def require_applicable(plugin: FullyShardedDataParallelPlugin, model: nn.Module) -> None:
    """Refuse a plan that names a module which is never called, or a user's plan with an entry that matches nothing."""
    modules, missed = every_path(model), []
    for entry in plan_for(plugin, model) or ():
        paths = _matches(entry, modules)
        missed += [] if paths else [entry]
        for kind in (type(modules[path]) for path in paths):
            if kind.forward is nn.Module.forward:
                raise ValueError(
                    f"`fsdp_plan` has `{entry}`, a {kind.__name__}, which is never called and so cannot be a unit. "
                    f"Name what it holds, as in `{entry}.*`."
                )
    if missed and plugin.fsdp_plan:
        raise ValueError(
            f"`fsdp_plan` has {missed}, which match no module of {type(model).__name__}. `*` stands for a layer's "
            f"number. The names nearest to the first are {nearest_names(missed[0].replace('*', '0'), modules)}."
        )


def planned_layers(plan: dict[str, str], model: nn.Module) -> set[nn.Module]:
    """Return what activation checkpointing should wrap: the outermost planned modules that have children."""
    modules = every_path(model)
    planned = {modules[path] for entry in plan for path in _matches(entry, modules)}
    blocks = {module for module in planned if any(module.children())}
    return blocks - {part for block in blocks for child in block.children() for part in child.modules()}


def units_of(plan: dict[str, str], model: nn.Module) -> list[Unit]:
    """Return the plan's units, innermost first as `fully_shard` needs. Empty if the plan misses all the layers."""
    modules, missed = every_path(model), []
    styles: dict[nn.Module, str] = {}
    for entry in sorted(plan, key=lambda entry: "*" not in entry):  # so that `layers.0` overrides `layers.*`
        paths = _matches(entry, modules)
        missed += [] if paths else [entry]
        styles |= {modules[path]: plan[entry] for path in paths}
    if missed:
        announce(f"These entries of {type(model).__name__}'s own FSDP plan match none of its modules: {missed}.")
    if (repeated := {entry for entry in plan if "*" in entry}) and repeated <= set(missed):
        return []

    _separate_other_dtypes(modules, styles)
    groups = {module: [module] for module in styles}
    for members in [*_sharing_parameters(modules, styles), _norm_and_head(model, modules, styles)]:
        merged = list(dict.fromkeys(member for module in members for member in groups[module]))
        groups |= dict.fromkeys(merged, merged)
    depth = {module: path.count(".") for path, module in modules.items()}
    unique = {id(group): group for module, group in groups.items() if module in styles}.values()
    units = [Unit(group, any(styles[module] == KEEP for module in group)) for group in unique]
    return sorted(units, key=lambda unit: -max(depth[module] for module in unit.modules))


def _matches(entry: str, modules: dict[str, nn.Module]) -> list[str]:
    """Return the paths that a plan's entry matches. A wrapper and what it wraps share a name: the wrapper counts."""
    pattern = re.compile(re.escape(entry).replace(r"\*", r"\d+"))
    paths: dict[str, str] = {}
    for path in modules:
        if plain_name(path) and any(map(pattern.fullmatch, spellings(path))):
            paths.setdefault(plain_name(path), path)
    return list(paths.values())


def _units_above(path: str, modules: dict[str, nn.Module], styles: dict[nn.Module, str]) -> tuple[nn.Module, ...]:
    """Return the units that contain a module, outermost first. Empty if only the root does."""
    parts = path.split(".") if path else []
    chain = (modules[".".join(parts[:end])] for end in range(1, len(parts) + 1))
    return tuple(module for module in chain if module in styles)


def _separate_other_dtypes(modules: dict[str, nn.Module], styles: dict[nn.Module, str]) -> None:
    """Give units of their own to modules that a model keeps in fp32. A unit's trainable parameters need one dtype."""
    by_unit = defaultdict(list)
    for path, module in modules.items():
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad:
                by_unit[_units_above(path, modules, styles)].append((path, parameter.dtype))
    for holders in by_unit.values():
        counts = Counter(dtype for _, dtype in holders)
        smallest = min(counts, key=lambda dtype: (dtype.itemsize, -counts[dtype]))
        for path, dtype in holders:
            if dtype != smallest and printed_name(path):
                styles.setdefault(modules[path], FREE)


def _sharing_parameters(modules: dict[str, nn.Module], styles: dict[nn.Module, str]) -> list[list[nn.Module]]:
    """Return the groups of units that must be merged because they share a parameter.

    A unit that shares with one further out is first removed from `styles`, which dissolves it into its parent.
    """
    paths = defaultdict(list)
    for path, module in modules.items():
        for parameter in module.parameters(recurse=False):
            paths[parameter].append(path)
    shared = [holders for holders in paths.values() if len(holders) > 1]
    while True:
        owners = [list(dict.fromkeys(_units_above(path, modules, styles) for path in holders)) for holders in shared]
        owners = [chains for chains in owners if len({chain[-1:] for chain in chains}) > 1]
        uneven = [chains for chains in owners if len({chain[:-1] if chain else None for chain in chains}) > 1]
        if not uneven:
            return [[chain[-1] for chain in chains] for chains in owners]
        del styles[max(uneven[0], key=len)[-1]]


def _norm_and_head(model: nn.Module, modules: dict[str, nn.Module], styles: dict[nn.Module, str]) -> list[nn.Module]:
    """Return the final norm and the head, to merge: the head is then gathered for losses that only read its weight."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    kept = {
        modules[path]: plain_name(path)
        for path in modules
        if styles.get(modules[path]) == KEEP and len(_units_above(path, modules, styles)) == 1
    }
    norms = [module for module, name in kept.items() if name.rpartition(".")[2] == "norm"]
    return [norms[-1], head] if norms and head in kept else []
