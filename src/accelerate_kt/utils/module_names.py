"""Finds the names by which a user knows modules and parameters, whatever has wrapped the model since."""

import difflib
import re
from collections.abc import Iterable

from accelerate.utils import fsdp2_canonicalize_names
from torch import nn

_PEFT_PARTS = re.compile(r"^base_model\.model(\.|$)|\.base_layer\b")
_WRAPPER_PARTS = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b")


def printed_name(path: str) -> str:
    """Strip the parts that activation checkpointing, FSDP and `torch.compile` put into a module's path."""
    return _WRAPPER_PARTS.sub("", path).lstrip(".")


def plain_name(path: str) -> str:
    """Strip what `printed_name` does, and PEFT's parts too."""
    return _PEFT_PARTS.sub("", printed_name(path))


def spellings(path: str) -> set[str]:
    """Return every way in which a user may write this path: with or without each kind of wrapper."""
    printed = printed_name(path)
    return {path, printed, printed.removeprefix("base_model.model."), plain_name(path)}


def every_path(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by path, parents first. A shared module appears under each of its paths."""
    return dict(model.named_modules(remove_duplicate=False))


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by their names in `state_dict`. A tied parameter appears under each."""
    return fsdp2_canonicalize_names(dict(model.named_parameters(remove_duplicate=False)))


def checked_names(model: nn.Module, names: Iterable[str], argument: str) -> list[str]:
    """Check the parameter names that a caller gave in `argument`, and return them as `state_dict` spells them."""
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise TypeError(f"`{argument}` must be a list of names, not {type(names).__name__}.")
    names, known = list(names), parameters_by_name(model)
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(f"`{argument}` must hold non-empty strings, not {name!r}.")
        if printed_name(name) not in known:
            nearest = difflib.get_close_matches(name, known, cutoff=0)
            raise ValueError(f"`{argument}` has the unknown parameter `{name}`. The nearest are {nearest}.")
    return [printed_name(name) for name in names]


def nearest_names(pattern: str, paths: Iterable[str]) -> list[str]:
    """Suggest up to three of `paths` for a regular expression that matches none."""
    names = [name for name in dict.fromkeys(map(plain_name, paths)) if name]
    literal = re.sub(r"\\d\+?|\.[*+]|[\\^$]", "", pattern)
    return [name for name in names if literal in name][:3] or difflib.get_close_matches(literal, names, cutoff=0)
