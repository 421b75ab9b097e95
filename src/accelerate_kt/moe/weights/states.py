"""The states of an expert weight, the moves between them, and the functions that make those moves.

Every change of state goes through this module, and is checked against `Move`. Assigning `parameter.data` is no move:
the parameter then is another weight, in that weight's state. docs/architecture.md has the diagram.
"""

import dataclasses
import enum
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.moe.weights import lazy
from accelerate_kt.utils.record import record_of
from accelerate_kt.utils.write_tracking import aliases


class State(enum.Enum):
    """How this rank holds a weight. In the first three, the parameter is a `LazyParameter`."""

    ON_DISK = "on disk"  # still in the checkpoint's files
    DOWNCAST = "downcast"  # in a smaller floating-point type than the parameter's, or mapped in any
    QUANTIZED = "quantized"
    PLAIN = "plain"  # an ordinary tensor
    REMOTE = "remote"  # empty, because another rank owns this `ModuleList` expert


_COMPACT = frozenset({State.DOWNCAST, State.QUANTIZED})
_IN_MEMORY = _COMPACT | {State.PLAIN}


@enum.unique
class Move(enum.Enum):
    """The allowed changes of state: from which states, to which, and who makes each."""

    # `materialize`, in `prepare` or at an earlier forward pass, puts it into its storage format.
    STORE = {State.ON_DISK, *_IN_MEMORY}, _IN_MEMORY, "`materialize`"
    # `materialize` goes back to the files, if the weight was stored earlier for another use.
    REOPEN = _COMPACT, {State.ON_DISK}, "`materialize`"
    # `materialize`, on several ranks, receives this rank's part from rank 0, or gives up another rank's expert.
    SPLIT = {State.ON_DISK, State.PLAIN}, {State.PLAIN, State.REMOTE}, "`materialize`"
    # The engine, before the weight trains, is merged into, is loaded into or is sent to other ranks.
    UPCAST = _COMPACT, {State.PLAIN}, "the engine"
    # Other code uses the values, so all of them are read, as stock loading would have done.
    USE = {State.ON_DISK}, {State.PLAIN}, "other code"
    # Other code changes the values, keeps their address, or records the gradient of a downcast weight.
    EDIT = _COMPACT, {State.PLAIN}, "other code"

    def __init__(self, sources: set[State], targets: set[State], mover: str) -> None:
        self.sources, self.targets, self.mover = sources, targets, mover

    def check(self, source: State, target: State) -> None:
        """Raise unless this move leads from `source` to `target`."""
        if source not in self.sources or target not in self.targets:
            raise RuntimeError(
                f"An expert weight that is {source.value} cannot become {target.value} by the move {self.name}, "
                f"which {self.mover} makes. This is a bug in accelerate-kt. Please report it."
            )


def state_of(parameter: Tensor) -> State:
    """Return the state of this rank's part of a weight. Changes nothing."""
    if (part := lazy.lazy_part(parameter)) is not None:
        storage = part.weight_storage
        return State.PLAIN if storage.plain is not None or storage.is_edited() else storage.state
    return State.REMOTE if "owner" in record_of(parameter) and not parameter.numel() else State.PLAIN


def store(parameter: nn.Parameter, held: "WeightStorage | Tensor", ranks: ExpertParallelGroup | None) -> nn.Parameter:
    """Hold a weight as `held`, which has its values in another format, and return the parameter to register.

    With `ranks`, `held` has this rank's experts only, and the result is a new DTensor. Otherwise it is `parameter`.
    """
    if ranks is None:
        _move_in_place(Move.STORE, parameter, held)
        return parameter
    Move.STORE.check(state_of(parameter), _state_when(held))
    return nn.Parameter(lazy.as_shard(held, parameter.shape, ranks), parameter.requires_grad)


def reopen(parameter: nn.Parameter) -> None:
    """Put a downcast or quantized weight back on disk, if it still knows its files. Leave any other as it is."""
    if (storage := lazy.storage_of(parameter)) and storage.origin:
        _move_in_place(Move.REOPEN, parameter, storage.origin.cast(storage.dtype))


def split(whole: nn.Parameter, part: nn.Parameter) -> None:
    """Give up a whole weight for `part`, this rank's part of it. `whole` is emptied, since an optimizer may hold it."""
    Move.SPLIT.check(state_of(whole), state_of(part))
    lazy.make_plain(whole, torch.empty(0, dtype=whole.dtype, device=whole.device))


def upcast(parameter: Tensor) -> None:
    """Make a downcast or quantized weight plain, in place and in the parameter's dtype. Leave any other as it is."""
    if (storage := lazy.storage_of(parameter)) and storage.is_in_memory:
        storage.to_plain(Move.UPCAST)
        lazy.sync(parameter)


def _move_in_place(move: Move, parameter: nn.Parameter, held: "WeightStorage | Tensor") -> None:
    """Hold the same weight in another way. Earlier views of a lazy parameter follow, unlike after an assignment."""
    move.check(state_of(parameter), _state_when(held))
    earlier = lazy.storage_of(parameter)
    if isinstance(held, WeightStorage):
        lazy.make_lazy(parameter, held)
        if earlier is not None:
            earlier.successor = held
    else:
        lazy.make_plain(parameter, held)
        if earlier is not None:
            earlier.plain = held


def _state_when(held: "WeightStorage | Tensor") -> State:
    return held.state if isinstance(held, WeightStorage) else State.PLAIN


_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_lenders: "weakref.WeakSet[WeightStorage]" = weakref.WeakSet()  # those that have an upcast copy


@dataclasses.dataclass(eq=False, kw_only=True)
class WeightStorage(ABC):
    """The values behind a lazy parameter and its detached views. storage.py has a subclass for each lazy state.

    Other code makes the moves `USE` and `EDIT` through it. Such code borrows one upcast copy, which all views share,
    and the weight is plain from the moment that the copy differs from what is stored.
    """

    state: ClassVar[State]
    shape: torch.Size  # of this rank's part: [experts, rows, columns], or [rows, columns] for one expert
    dtype: torch.dtype  # the parameter's
    earlier_dtypes: tuple[torch.dtype, ...] = ()  # through which the parameter has been cast
    origin: "WeightStorage | None" = None  # on disk, if reading it again would give more exact values
    is_mapped: bool = False  # from the expert cache
    plain: Tensor | None = dataclasses.field(default=None, init=False)  # after a move to the plain state
    successor: "WeightStorage | None" = dataclasses.field(default=None, init=False)  # after a move to a lazy state
    identity: torch.UntypedStorage | None = dataclasses.field(default=None, init=False)  # see `lazy._Identity`
    _copy: Tensor | None = dataclasses.field(default=None, init=False)

    @property
    def is_in_memory(self) -> bool:
        return self.state is not State.ON_DISK

    @property
    def is_quantized(self) -> bool:
        return self.state is State.QUANTIZED

    @abstractmethod
    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        """Return one expert's [rows, columns], in `dtype` or in the stored type. Do not write into it."""

    def read(self, expert: int) -> Tensor:
        """Return one expert's [rows, columns], rounded by every cast so far, in no more bits than that needs."""
        dtypes = *self.earlier_dtypes, self.dtype
        values = self.matrix(expert, dtypes[0])
        for dtype in dtypes:
            values = values if torch.promote_types(values.dtype, dtype) == dtype else values.to(dtype)
        return values

    def values(self) -> Tensor:
        """Return all values in a new tensor, of `shape` and `dtype`."""
        with torch.inference_mode(False):
            result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            for expert, matrix in self._matrices_of(result):
                matrix.copy_(self.read(expert))
        return result

    def cast(self, dtype: torch.dtype) -> Self:
        """Return an independent weight of another dtype, which shares the stored values."""
        earlier_dtypes = self.earlier_dtypes if dtype == self.dtype else (*self.earlier_dtypes, self.dtype)
        return dataclasses.replace(self, dtype=dtype, earlier_dtypes=earlier_dtypes)

    def to_plain(self, move: Move | None = None) -> Tensor:
        """Make the weight plain, and return its values. Without `move`, other code is the cause."""
        if self.plain is None:
            (move or (Move.EDIT if self.is_in_memory else Move.USE)).check(self.state, State.PLAIN)
            self.plain, self._copy = self.values() if self._copy is None else self._copy, None
        return self.plain

    def borrow(self) -> Tensor:
        """Lend the values to other code, which may write to them for as long as it keeps any view of them."""
        if self.plain is not None or not self.is_in_memory:
            return self.to_plain().detach()
        if self._copy is None:
            for other in list(_lenders):  # so that a loop over all weights holds one copy at a time
                if not other.is_borrowed():
                    other.reconcile()
            self._copy = self.values()
            _lenders.add(self)
        return self._copy.detach()

    def is_borrowed(self) -> bool:
        """Whether other code still has a view of the upcast copy."""
        return self._copy is not None and aliases(self._copy) > 2  # the copy itself, and its storage's Python object

    def is_edited(self) -> bool:
        """Whether other code has changed the upcast copy.

        The bits are compared, since a version counter misses writes through `.data`, NumPy and collectives.
        """
        if self._copy is None:
            return False
        bits, matrices = _INTEGER_OF_SIZE[self.dtype.itemsize], self._matrices_of(self._copy)
        return not all(torch.equal(m.view(bits), self.read(e).to(self.dtype).view(bits)) for e, m in matrices)

    def reconcile(self) -> None:
        """Keep the upcast copy as the plain weight if it was edited. Otherwise free it, once nobody uses it."""
        if self.is_edited():
            self.to_plain()
        if not self.is_borrowed():
            self._copy = None
            _lenders.discard(self)

    def _matrices_of(self, values: Tensor) -> Iterator[tuple[int, Tensor]]:
        return enumerate(values.view(self.shape[:-2].numel(), *self.shape[-2:]))
