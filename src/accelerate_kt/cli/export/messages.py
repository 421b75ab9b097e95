"""Words that several errors share."""

from collections.abc import Sequence

OTHER_BASE = "Give the model that was trained as --base."
MERGE_IN_PEFT = "Load the model with its adapter in PEFT, and use `merge_and_unload` and `save_pretrained`."


def some_of(names: Sequence[str]) -> str:
    return f"`{names[0]}`" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
