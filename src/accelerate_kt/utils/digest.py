"""A digest that tells one weight from another by a sample of its values, however it is sharded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_SAMPLES = 4096
_PRIME = 2_147_483_647

Parts = dict[tuple[int, ...], int]  # each shard's sum, by the index at which it starts, so that replicas count once


def local_parts(tensor: Tensor) -> Parts:
    """Return this rank's contribution to the digest of a tensor or a DTensor."""
    if tensor.is_meta or not tensor.numel():
        return {}
    shape, start = tensor.shape or (1,), (0,) * max(tensor.ndim, 1)
    if hasattr(tensor, "device_mesh"):
        sharded = cast("DTensor", tensor)
        start, tensor = tuple(sharded.__create_chunk_list__()[0].offsets), sharded.to_local()
    return parts_at(torch.atleast_1d(tensor.detach()).as_subclass(Tensor), start, shape)


def parts_at(values: Tensor, start: tuple[int, ...], shape: Sequence[int]) -> Parts:
    """Return the contribution of `values`, the block that begins at index `start` in a tensor of `shape`."""
    values = values.view(torch.uint8) if values.itemsize == 1 else values
    return sampled_parts(lambda places: values[places.to(values.device).unbind(1)], values.shape, start, shape)


def sampled_parts(
    read: Callable[[Tensor], Tensor], size: Sequence[int], start: tuple[int, ...], shape: Sequence[int]
) -> Parts:
    """Do what `parts_at` does for a block of `size`, whose values `read` gives at some places [count, dimensions].

    Values are rounded to bf16, so that a model has the same digest in fp32 and in bf16.
    """
    with torch.device("cpu"):
        count = torch.Size(shape).numel()
        positions = torch.arange(0, count, count // _SAMPLES | 1)
        places = torch.stack(torch.unravel_index(positions, shape), 1) - torch.tensor(start)
        is_here = ((places >= 0) & (places < torch.tensor(size))).all(1)
    if not is_here.any():
        return {}
    bits = read(places[is_here]).cpu().bfloat16().nan_to_num().view(torch.int16)
    return {start: int((bits.long() * ((positions[is_here] + 1) % _PRIME * 48_271 % _PRIME)).sum())}


def digest_of(parts: Iterable[Mapping[tuple[int, ...], int]]) -> int:
    """Combine every rank's contribution into the digest."""
    return sum({start: value for part in parts for start, value in part.items()}.values()) % 2**53  # exact in JSON
