"""Moves bytes between ranks in tensors of a few fixed sizes.

Everything that depends on the true length (padding, joining, cutting) happens on the host. The device sees only whole
pieces, because there even a slice is compiled once per length.
"""

import torch
import torch.distributed as dist
from accelerate.state import PartialState
from accelerate.utils import DistributedType

# Powers of four: one or two pieces of one size then make up any power of two, with half as many shapes.
SIZES = tuple(4**exponent for exponent in range(2, 12))  # 16 B to 4 MiB


def gather_bytes(data: bytes, lengths: list[int]) -> list[bytearray]:
    """Every rank's `data`, given the length of each."""
    received = [bytearray() for _ in lengths]
    for start, size in _cuts(max(lengths)):
        pieces = _all_gather(_piece(data, start, size))
        for buffer, length, piece in zip(received, lengths, pieces, strict=True):
            buffer += piece.numpy().data[: max(length - start, 0)]
    return received


def broadcast_bytes(data: bytes, length: int, source: int) -> bytearray:
    """The source's `data`, given its length. The other ranks pass no bytes."""
    received = bytearray()
    for start, size in _cuts(length):
        received += _broadcast(_piece(data, start, size), source).numpy().data[: length - start]
    return received


def _cuts(length: int) -> list[tuple[int, int]]:
    """The start and size of each piece. Padding at most doubles a length of 8 or more."""
    size = max((size for size in SIZES if size < 2 * length), default=SIZES[0])
    return [(start, size) for start in range(0, length, size)]


def _piece(data: bytes, start: int, size: int) -> torch.Tensor:
    padded = bytearray(size)
    part = memoryview(data)[start : start + size]
    padded[: len(part)] = part
    return torch.frombuffer(padded, dtype=torch.uint8).to(PartialState().device)


def _all_gather(piece: torch.Tensor) -> list[torch.Tensor]:
    state = PartialState()
    if state.distributed_type == DistributedType.XLA:
        return list(_on_xla("all_gather", piece).split(len(piece)))
    pieces = [torch.empty_like(piece) for _ in range(state.num_processes)]
    dist.all_gather(pieces, piece)
    return [piece.cpu() for piece in pieces]


def _broadcast(piece: torch.Tensor, source: int) -> torch.Tensor:
    if PartialState().distributed_type == DistributedType.XLA:
        return _on_xla("all_reduce", "sum", piece)  # the other ranks add zeros; one graph serves every source
    dist.broadcast(piece, source)
    return piece.cpu()


def _on_xla(collective: str, *args: object) -> torch.Tensor:
    """Run a collective as a graph of its own. Joined to the caller's pending work, it would be compiled anew."""
    import torch_xla
    from torch_xla.core import xla_model

    torch_xla.sync()
    result = getattr(xla_model, collective)(*args)
    torch_xla.sync()
    return result.cpu()
