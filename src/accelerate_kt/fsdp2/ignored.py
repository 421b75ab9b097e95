"""Which of a model's modules `ignored_modules` means."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from accelerate import PartialState
from torch import nn

from accelerate_kt.fsdp2.settings import ignored_entries
from accelerate_kt.log import announce
from accelerate_kt.names import every_path, nearest_names, spellings
from accelerate_kt.overriding import overridden


def find_ignored(entries: Iterable[re.Pattern[str] | nn.Module], model: nn.Module) -> list[nn.Module]:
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


def ignoring_modules(plugin: Any, model: nn.Module) -> AbstractContextManager[None]:
    """For FSDP1, where upstream takes only one pattern or a list of modules."""
    entries = ignored_entries(plugin)
    modules = find_ignored(entries, model)
    for module in modules:
        if module not in entries:  # upstream moves what a pattern matches, and leaves a given module where it is
            module.to(PartialState().device)
    return overridden(plugin, ignored_modules=modules or None)
