"""`gather_object` and `broadcast_object_list` for devices that compile a graph for each tensor shape.

A call starts with an exchange of headers, so that all ranks go on or all of them raise. The pickles then travel in
pieces of a few fixed sizes. Padding, joining and cutting happen on the host, because on the device even a slice is
compiled once for each length.
"""

import io
import os
import pickle
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.state import PartialState
from accelerate.utils import TORCH_DISTRIBUTED_OPERATION_TYPES, DistributedType
from accelerate.utils.operations import DistributedOperationException

from accelerate_kt.config.values import BOOLEAN

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# Powers of four: one or two pieces of one size then make up any power of two, with half as many shapes.
SIZES = tuple(4**exponent for exponent in range(2, 12))  # 16 B to 4 MiB

SWITCH = "ACCELERATE_PAD_OBJECT_COLLECTIVES"
MAX_BYTES = 2**31  # of one rank's pickles

_HEADER = struct.Struct("<IIi?3x")  # sent as bytes, since Neuron truncates 64-bit integers; fills the smallest piece
_EVERY_RANK = -1


class _Header(NamedTuple):
    length: int
    slots: int  # the length of the list to broadcast from or into
    source: int
    failed: bool  # then the bytes are the reason


def padding_is_on() -> bool:
    """Whether to use these collectives: on Neuron, unless ACCELERATE_PAD_OBJECT_COLLECTIVES says otherwise."""
    state = PartialState()
    setting = os.environ.get(SWITCH, "").strip()
    try:
        wanted = BOOLEAN.read(setting) if setting else state.device.type == "neuron"
    except ValueError:
        raise ValueError(f"{SWITCH} is {setting!r}. Set it to 1 or 0, or unset it to pad on Neuron only.") from None
    return wanted and state.distributed_type in (*TORCH_DISTRIBUTED_OPERATION_TYPES, DistributedType.XLA)


def gather_object(items: Iterable[Any]) -> list[Any]:
    """Concatenate the items of all ranks, in rank order."""
    data, headers = _exchange_headers([items], slots=1, source=None)
    pickles = _gather_bytes(data, [header.length for header in headers])
    return [item for pickled in pickles for item in pickle.loads(pickled)]


def broadcast_object_list(objects: list[Any], source: int) -> list[Any]:
    """Fill `objects` in place with the source rank's, and return it."""
    is_source = PartialState().process_index == source
    data, headers = _exchange_headers(objects if is_source else [], slots=len(objects), source=source)
    received = _broadcast_bytes(data, headers[source].length, source)
    if not is_source:  # as in torch, the source keeps its own objects, and each entry is a pickle of its own
        stream = io.BytesIO(received)
        for index in range(len(objects)):
            objects[index] = pickle.load(stream)
    return objects


def _exchange_headers(objects: list[object], slots: int, source: int | None) -> tuple[bytes, list[_Header]]:
    """Pickle the objects and all-gather the headers, or raise on every rank. `source` is None in a gather."""
    ranks = PartialState().num_processes
    failure = None
    try:
        if source is not None and source not in range(ranks):
            raise DistributedOperationException(f"from_process is {source!r}. Pass a rank from 0 to {ranks - 1}.")
        data = _pickle(objects)
        own = _Header(len(data), slots, _EVERY_RANK if source is None else int(source), failed=False)
    except DistributedOperationException as error:
        failure, data = error, str(error).encode(errors="replace")
        own = _Header(len(data), slots, _EVERY_RANK, failed=True)
    headers = [_Header(*_HEADER.unpack(raw)) for raw in _gather_bytes(_HEADER.pack(*own), [_HEADER.size] * ranks)]

    operation = "gather_object" if source is None else "broadcast_object_list"
    if any(header.failed for header in headers):
        reasons = _gather_bytes(data if failure else b"", [header.length if header.failed else 0 for header in headers])
        lines = [f"{operation} failed on rank {rank}: {text.decode()}" for rank, text in enumerate(reasons) if text]
        raise DistributedOperationException("\n".join(lines)) from failure
    if len({header.source for header in headers}) > 1:
        calls = ["gather" if header.source == _EVERY_RANK else f"broadcast from {header.source}" for header in headers]
        raise DistributedOperationException(
            f"{operation}: the ranks make different calls, {calls}. Make the same call on every rank."
        )
    if len({header.slots for header in headers}) > 1:
        raise DistributedOperationException(
            f"{operation}: the ranks' lists have the lengths {[header.slots for header in headers]}. "
            f"Pass a list as long as rank {source}'s on every rank; it may be filled with None."
        )
    return data, headers


def _pickle(objects: list[object]) -> bytes:
    buffer = _LimitedBuffer()
    try:
        for entry in objects:
            pickle.dump(entry, buffer)
    except DistributedOperationException:
        raise
    except Exception as error:  # an object's own `__reduce__` may raise anything
        raise DistributedOperationException(
            f"its object cannot be pickled ({type(error).__name__}: {error}). Send plain data instead."
        ) from error
    return buffer.getvalue()


class _LimitedBuffer(io.BytesIO):
    """A buffer that stops a pickle at the size limit, before it has filled the memory."""

    def write(self, data: "ReadableBuffer") -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise DistributedOperationException(
                f"its pickle is over the limit of {MAX_BYTES:,} bytes. Send it in parts, or through a file."
            )
        return super().write(data)


def _gather_bytes(data: bytes, lengths: list[int]) -> list[bytearray]:
    """All-gather bytes, given how many each rank has."""
    received = [bytearray() for _ in lengths]
    for start, size in _piece_ranges(max(lengths)):
        pieces = _all_gather(_padded_piece(data, start, size))
        for buffer, length, piece in zip(received, lengths, pieces, strict=True):
            buffer += piece.numpy().data[: max(length - start, 0)]
    return received


def _broadcast_bytes(data: bytes, length: int, source: int) -> bytearray:
    """Broadcast the source's bytes, given how many it has. The other ranks pass none."""
    received = bytearray()
    for start, size in _piece_ranges(length):
        received += _broadcast(_padded_piece(data, start, size), source).numpy().data[: length - start]
    return received


def _piece_ranges(length: int) -> list[tuple[int, int]]:
    """Return the start and size of each piece. Padding at most doubles a length of 8 or more."""
    size = max((size for size in SIZES if size < 2 * length), default=SIZES[0])
    return [(start, size) for start in range(0, length, size)]


def _padded_piece(data: bytes, start: int, size: int) -> torch.Tensor:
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
