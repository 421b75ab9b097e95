"""Writing what `torch.save` would, without having all the tensors at once."""

import functools
import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only


def outline_of(values: Any, device: str = "meta") -> Any:
    """The same, with empty tensors of the whole shapes. Tied tensors stay tied."""
    made: dict[int, Tensor] = {}

    def empty(tensor: Tensor) -> Tensor:
        return made.setdefault(id(tensor), torch.empty(tensor.shape, dtype=tensor.dtype, device=device))

    return tree_map_only(Tensor, empty, values)


def write_piecewise(path: Path, outline: dict[str, Any], values: Iterable[tuple[tuple[Any, ...], Any]]) -> None:
    """Each value comes with the keys that lead to it in the outline."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Until it is filled the file would load as zeros, so it has another name.
    unfilled = path.with_name(f".{path.name}.unfilled")
    unfilled.unlink(missing_ok=True)  # a link would be written through
    with FakeTensorMode():
        outline = outline_of(outline, "cpu")
    try:
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(outline, unfilled)
        with FakeTensorMode():
            places = torch.load(unfilled, weights_only=False)  # just written here
        with unfilled.open("r+b") as file:
            for keys, value in values:
                place = functools.reduce(operator.getitem, keys, places)
                for room, tensor in zip(tree_leaves(place), tree_leaves(value), strict=True):
                    if isinstance(tensor, Tensor) and tensor.numel():
                        file.seek(room.untyped_storage()._checkpoint_offset)
                        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        unfilled.replace(path)
    finally:
        unfilled.unlink(missing_ok=True)
