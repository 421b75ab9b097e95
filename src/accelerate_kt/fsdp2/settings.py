"""Parses the two FSDP settings that we extend, `fsdp_plan` and `ignored_modules`, and finds the ignored modules."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

import yaml
from accelerate import FullyShardedDataParallelPlugin, PartialState
from torch import nn

from accelerate_kt.config.values import shown
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.module_names import every_path, nearest_names, spellings
from accelerate_kt.utils.overriding import overridden
from accelerate_kt.utils.record import update_record

FREE, KEEP = "free_full_weight", "keep_full_weight"
PLAN_VARIABLE = "FSDP_PLAN"
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^{\[]*[}\]])")


def complete_plugin(plugin: FullyShardedDataParallelPlugin, fsdp_plan: object, was_given_policy: bool) -> None:
    """Validate both settings on a new plugin, and store the plan from `fsdp_plan` or the environment."""
    if plugin.ignored_modules is not None and not ignored_entries(plugin):
        plugin.ignored_modules = None  # upstream takes "" for the whole model
    plugin.fsdp_plan = read_plan(os.environ.get(PLAN_VARIABLE) if fsdp_plan is None else fsdp_plan)
    if plugin.fsdp_plan and plugin.fsdp_version != 2:
        raise ValueError("`fsdp_plan` needs FSDP2. Set `fsdp_version` to 2.")
    # Upstream stores None both for NO_WRAP and for no choice at all.
    update_record(plugin, chose_no_wrap=was_given_policy and plugin.auto_wrap_policy is None)


def read_plan(given: object) -> dict[str, str] | None:
    """Parse an `fsdp_plan` value, a mapping or its YAML text, into a style for each module path."""
    expected = f'a mapping such as {{"layers.*": "{FREE}", "head": "{KEEP}"}}'
    try:
        plan = yaml.safe_load(given) if isinstance(given, str) else given
    except yaml.YAMLError as error:
        raise ValueError(f"`fsdp_plan` is `{given}`, but must be {expected}.") from error
    if plan is None:
        return None
    if not isinstance(plan, Mapping) or any(isinstance(style, list | Mapping) for style in plan.values()):
        raise ValueError(f"`fsdp_plan` is {shown(given)}, but must be {expected}.")
    styles = {str(path): str(style).strip().lower() for path, style in plan.items()}
    for path, style in styles.items():
        if style not in (FREE, KEEP):
            raise ValueError(f"`fsdp_plan` gives `{path}` the unknown style `{style}`. Use {FREE} or {KEEP}.")
    return styles


def ignored_entries(plugin: FullyShardedDataParallelPlugin) -> list[re.Pattern[str] | nn.Module]:
    """Return the plugin's `ignored_modules` as a flat list of patterns and modules."""
    given = plugin.ignored_modules
    if isinstance(given, Iterable) and not isinstance(given, str | list | tuple | set | nn.Module):
        given = plugin.ignored_modules = list(given)  # a generator would serve only the first model
    return read_ignored(given)


def read_ignored(given: object) -> list[re.Pattern[str] | nn.Module]:
    """Parse an `ignored_modules` value: a pattern, a module, comma-separated patterns, or a list of any of these."""
    if given is None:
        return []
    if isinstance(given, re.Pattern | nn.Module):
        return [given]
    if isinstance(given, str):
        return [_compiled(pattern) for pattern in _patterns_in(given.strip()) if pattern]
    if isinstance(given, Iterable) and not isinstance(given, Mapping | bytes) and not hasattr(given, "shape"):
        return [entry for item in given for entry in read_ignored(item)]
    raise TypeError(
        f"`ignored_modules` takes regular expressions, modules, or a list of them, not {type(given).__name__}."
    )


def _patterns_in(text: str) -> list[str]:
    if not re.match(r"""\[\s*["'\]]""", text):  # else it is a list, as the launcher writes one into its variable
        return [part.strip() for part in _COMMA_OUTSIDE_BRACKETS.split(text)]
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as "\."
            return [pattern for item in ast.literal_eval(text) for pattern in _patterns_in(item.strip())]
    except (SyntaxError, ValueError, AttributeError) as error:
        raise ValueError(f"`ignored_modules` is `{text}`, which is not a list of quoted patterns.") from error


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"`ignored_modules` has `{pattern}`, which is not a regular expression: {error}. It must match a module's "
            r"whole name, as `.*\.mlp` does."
        ) from error


def find_ignored(entries: Iterable[re.Pattern[str] | nn.Module], model: nn.Module) -> list[nn.Module]:
    """Return the model's outermost modules that the entries match, and warn of entries that match none."""
    modules, present, found = every_path(model), set(model.modules()), []
    for entry in entries:
        if isinstance(entry, nn.Module):
            matches = [module for module in entry.modules() if module in present]
            if not matches:
                announce(f"`ignored_modules` has a {type(entry).__name__} that is no part of {type(model).__name__}.")
        else:
            matches = [module for path, module in modules.items() if any(map(entry.fullmatch, spellings(path)))]
            if not matches:
                announce(
                    f"`ignored_modules` has `{entry.pattern}`, which matches no module's whole name in "
                    f"{type(model).__name__}. The nearest are {nearest_names(entry.pattern, modules)}."
                )
        found += matches
    inner = {part for module in found for child in module.children() for part in child.modules()}
    return [module for module in dict.fromkeys(found) if module not in inner]


def ignoring_modules(plugin: FullyShardedDataParallelPlugin, model: nn.Module) -> AbstractContextManager[None]:
    """Resolve `ignored_modules` to modules inside the block. For FSDP1, upstream takes only those or one pattern."""
    entries = ignored_entries(plugin)
    modules = find_ignored(entries, model)
    for module in modules:
        if module not in entries:  # upstream moves what a pattern matches, and leaves a given module where it is
            module.to(PartialState().device)
    return overridden(plugin, ignored_modules=modules or None)
