"""The names by which a user knows a module, whatever has wrapped the model since."""

import difflib
import re
from collections.abc import Iterable

from accelerate.utils import fsdp2_canonicalize_names
from torch import nn

_PEFT_PARTS = re.compile(r"^base_model\.model(\.|$)|\.base_layer\b")
_WRAPPER_PARTS = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b")


def printed_name(path: str) -> str:
    """Without what checkpointing and compilation put into it: as the model printed before `prepare`."""
    return _WRAPPER_PARTS.sub("", path).lstrip(".")


def plain_name(path: str) -> str:
    """Without what PEFT put into it either."""
    return _PEFT_PARTS.sub("", printed_name(path))


def spellings(path: str) -> set[str]:
    printed = printed_name(path)
    return {path, printed, printed.removeprefix("base_model.model."), plain_name(path)}


def every_path(model: nn.Module) -> dict[str, nn.Module]:
    """A shared module appears under each of its paths. Parents come before their children."""
    return dict(model.named_modules(remove_duplicate=False))


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under the names of `state_dict`. A tied parameter appears under each."""
    return fsdp2_canonicalize_names(dict(model.named_parameters(remove_duplicate=False)))


def checked_names(model: nn.Module, names: Iterable[str], argument: str) -> list[str]:
    """Parameter names that a caller gave, as `state_dict` spells them."""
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
    names = [name for name in dict.fromkeys(map(plain_name, paths)) if name]
    literal = re.sub(r"\\d\+?|\.[*+]|[\\^$]", "", pattern)
    return [name for name in names if literal in name][:3] or difflib.get_close_matches(literal, names, cutoff=0)
