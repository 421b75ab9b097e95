"""Parameters with a weight's shape and type, whose values are held lazily: still in a file, narrower, or quantized.

PEFT, Trainer and optimizers see an ordinary parameter. It has no memory of its own, and every operation on it gets real
values. What happens then depends on the values, never on the operation's name:

| Held      | Any use                                         | Becomes an ordinary tensor |
|-----------|-------------------------------------------------|----------------------------|
| In a file | Reads it all                                    | At once                    |
| In memory | Borrows one decoded copy, which all views share | Once that copy has changed |
"""

import dataclasses
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from accelerate_kt.utils.write_tracking import aliases

_FACTS = frozenset(
    {
        *("size", "dim", "numel", "nelement", "__len__", "element_size", "stride", "storage_offset", "get_device"),
        *("is_floating_point", "is_complex", "is_inference", "requires_grad_", "__hash__"),
        *("register_hook", "register_post_accumulate_grad_hook"),
    }
)
_PROPERTIES_OF_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})  # all others are facts
_CASTS = frozenset({"to", "cpu", "float", "double", "half", "bfloat16"})
_SAME_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_lenders: "weakref.WeakSet[WeightStorage]" = weakref.WeakSet()


class _Address(torch.UntypedStorage):
    """What `untyped_storage()` gives, by which libraries tell tensors apart and size their files. It holds nothing."""

    claimed_bytes: int

    def nbytes(self) -> int:
        return self.claimed_bytes


@dataclasses.dataclass(eq=False, kw_only=True)
class WeightStorage(ABC):
    """How a weight is held. It is shared by a parameter and its detached views."""

    is_in_memory: ClassVar[bool] = True
    is_quantized: ClassVar[bool] = False
    shape: torch.Size  # of this rank's part
    dtype: torch.dtype
    earlier_types: tuple[torch.dtype, ...] = ()  # through which it has been cast
    plain: Tensor | None = dataclasses.field(default=None, init=False)  # once it is an ordinary tensor
    successor: "WeightStorage | None" = dataclasses.field(default=None, init=False)  # once it is held in another way
    _loan: Tensor | None = dataclasses.field(default=None, init=False)
    _address: _Address | None = dataclasses.field(default=None, init=False)

    @abstractmethod
    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        """One [rows, columns] matrix, in `dtype` or in the type that it is stored in. Do not write into it."""

    def read(self, expert: int) -> Tensor:
        """One matrix, rounded as every cast so far would have, but in no more bits than it needs."""
        types = *self.earlier_types, self.dtype
        values = self.matrix(expert, types[0])
        for dtype in types:
            values = values if torch.promote_types(values.dtype, dtype) == dtype else values.to(dtype)
        return values

    def values(self) -> Tensor:
        """A new tensor with all of them."""
        with torch.inference_mode(False):
            result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            for expert, matrix in self._matrices_of(result):
                matrix.copy_(self.read(expert))
        return result

    def cast(self, dtype: torch.dtype) -> Self:
        """An independent copy, which shares what is stored."""
        earlier_types = self.earlier_types if dtype == self.dtype else (*self.earlier_types, self.dtype)
        return dataclasses.replace(self, dtype=dtype, earlier_types=earlier_types)

    def materialize(self) -> Tensor:
        """Become an ordinary tensor for good."""
        if self.plain is None:
            self.plain, self._loan = self.values() if self._loan is None else self._loan, None
        return self.plain

    def borrow(self) -> Tensor:
        """The values, in memory that may be written to for as long as the caller keeps any view of it."""
        if self.plain is not None or not self.is_in_memory:
            return self.materialize().detach()
        if self._loan is None:
            for other in list(_lenders):  # so that a loop over all weights holds one copy at a time
                if not other.is_borrowed():
                    other.check_loan()
            self._loan = self.values()
            _lenders.add(self)
        return self._loan.detach()

    def is_borrowed(self) -> bool:
        return self._loan is not None and aliases(self._loan) > 2  # the loan itself, and its storage's Python object

    def check_loan(self) -> None:
        """Keep the decoded copy if it has changed, and free it if it has not and nobody uses it.

        It is compared by value, since a version counter misses writes through `.data`, NumPy and collectives.
        """
        if self._loan is not None and self._differs_from(self._loan):
            self.materialize()
        if not self.is_borrowed():
            self._loan = None
            _lenders.discard(self)

    def address(self) -> _Address:
        if self._address is None:
            storage: Any = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()  # which cannot grow
            storage.__class__, storage.claimed_bytes = _Address, self.shape.numel() * self.dtype.itemsize
            self._address = storage
        return self._address

    def _differs_from(self, values: Tensor) -> bool:
        bits, matrices = _SAME_SIZE[self.dtype.itemsize], self._matrices_of(values)
        return not all(torch.equal(m.view(bits), self.read(e).to(self.dtype).view(bits)) for e, m in matrices)

    def _matrices_of(self, values: Tensor) -> Iterator[tuple[int, Tensor]]:
        return enumerate(values.view(self.shape[:-2].numel(), *self.shape[-2:]))


class LazyParameter(nn.Parameter):
    _content: WeightStorage
    is_view: bool  # a passing one, as in a state dict, rather than a parameter or a DTensor's local tensor

    def __new__(cls, content: WeightStorage, requires_grad: bool, is_view: bool = False) -> "LazyParameter":
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, content.shape, dtype=content.dtype, device=torch.device("cpu"), requires_grad=requires_grad
            )
        self._content, self.is_view = content, is_view
        return self

    @property
    def content(self) -> WeightStorage:
        while self._content.successor is not None:
            self._content = self._content.successor
        return self._content

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self.content).__name__} weights of shape {tuple(self.shape)}, standing for {self.dtype}"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if (content := storage_of(self)) is None:
            return self.__deepcopy__(memo)
        return memo.setdefault(id(self), LazyParameter(dataclasses.replace(content), self.requires_grad, self.is_view))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.content.borrow().clone(), self.requires_grad).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_fact = name in _FACTS
        if name in ("__get__", "__set__"):
            is_fact = (attribute := func.__self__.__name__) not in _PROPERTIES_OF_VALUES  # type: ignore[attr-defined]
            name = attribute if name == "__get__" else f"{attribute}="
        if is_fact:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "_has_compatible_shallow_copy_type":
            return func(*tree_map_only(LazyParameter, lambda _: torch.empty(0, device="cpu"), args))
        if (
            args
            and isinstance(args[0], LazyParameter)
            and (answer := _lazily(func, name, args, kwargs)) is not NotImplemented
        ):
            return answer
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what skips `__torch_function__`: a DTensor around it, `torch.tensor`, `as_tensor` and the like."""
        first, kwargs = args[0], kwargs or {}
        if func is torch.ops.aten.detach.default and first.content.plain is None:
            return LazyParameter(first.content, False, first.is_view)
        if func is torch.ops.aten._to_copy.default and not _records_grad(first):
            result = func(torch.empty(0, dtype=first.dtype, device="cpu"), **kwargs)
            first.content.check_loan()
            if first.content.plain is None and result.is_cpu and _is_other_float(result.dtype, first.dtype):
                return LazyParameter(first.content.cast(result.dtype), False, first.is_view)
        args, kwargs = tree_map_only(LazyParameter, lambda each: each.content.borrow(), (args, kwargs))
        return func(*args, **kwargs)


def _lazily(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """The result of a method that need not read the values, or `NotImplemented`."""
    first, *others = args
    if name == "data=":
        _assign(first, *others)
        return None
    if name not in ("detach", "data", "untyped_storage", "is_contiguous", "data_ptr", *_CASTS):
        return NotImplemented
    if (content := storage_of(first)) is None:
        return NotImplemented
    if name in ("detach", "data"):
        return LazyParameter(content, False, is_view=True)
    if name == "untyped_storage":
        return content.address()
    if name in _CASTS:
        result = func(torch.empty(0, dtype=content.dtype, device="cpu"), *others, **kwargs)
        if result.is_cpu and result.dtype == content.dtype and not (kwargs.get("copy") or True in others[1:]):
            return first
        if result.is_cpu and _is_other_float(result.dtype, content.dtype) and not _records_grad(first):
            return LazyParameter(content.cast(result.dtype), False, is_view=True)
        return NotImplemented
    # safetensors asks `is_contiguous`, and then reads the memory at `data_ptr`. Others want only an identity, which
    # must not cost a quantized model its format.
    if name == "data_ptr" and content.is_quantized:
        return content.address().data_ptr()
    if name == "is_contiguous" and not (first.is_view and content.is_in_memory):
        return not content.is_quantized
    make_plain(first, _lasting_values(first))
    return NotImplemented


def _on_values(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    loans: list[tuple[LazyParameter, Tensor, int]] = []

    def real(stand_in: LazyParameter) -> Tensor:
        content = stand_in.content
        trains = _records_grad(stand_in) and not content.is_quantized
        if content.plain is not None or not content.is_in_memory or trains:
            make_plain(stand_in, content.materialize())
            return stand_in
        loans.append((stand_in, loan := content.borrow(), loan._version))
        return loan

    args, kwargs = tree_map_only(LazyParameter, real, (args, kwargs))
    result = func(*args, **kwargs)
    if written := {id(loan): each for each, loan, version in loans if loan._version != version}:
        result = tree_map_only(Tensor, lambda t: _after_write(written[id(t)], t) if id(t) in written else t, result)
    lenders = [each for each, _, _ in loans]
    del args, kwargs, loans[:]
    for each in lenders:
        if isinstance(each, LazyParameter) and not each.content.is_borrowed():
            storage_of(each)
    return result


def _after_write(stand_in: LazyParameter, loan: Tensor) -> Tensor:
    """An operation in place returns its argument. One such as `set_` also gives it other memory, or another shape."""
    if not loan.is_set_to(stand_in.content.borrow()):
        stand_in.content.materialize()
        make_plain(stand_in, loan)
    return stand_in


def _assign(target: LazyParameter, values: Tensor) -> None:
    """`target.data = values`."""
    if isinstance(values, LazyParameter) and (content := storage_of(values)):
        if content is not target.content:
            lazy_parameter(target, content)
    else:
        make_plain(target, values)


def _lasting_values(stand_in: LazyParameter) -> Tensor:
    """For code that keeps an address. A view keeps its loan while it lives, and a parameter would never return it."""
    return stand_in.content.borrow() if stand_in.is_view else stand_in.content.materialize()


def _is_other_float(dtype: torch.dtype, present: torch.dtype) -> bool:
    return dtype != present and dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def _records_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def storage_of(tensor: Any) -> WeightStorage | None:
    """How a tensor, or this rank's part of a DTensor, is held. None if it is ordinary, or has just become so."""
    tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if not isinstance(tensor, LazyParameter):
        return None
    tensor.content.check_loan()
    if tensor.content.plain is None:
        return tensor.content
    make_plain(tensor, tensor.content.plain)
    return None


def lazy_parameter(parameter: Any, content: WeightStorage) -> LazyParameter:
    """Turn a parameter into a stand-in. In place, since an optimizer may hold it."""
    _swap(
        parameter,
        LazyParameter(content, parameter.requires_grad, isinstance(parameter, LazyParameter) and parameter.is_view),
    )
    return parameter


def hold_as(parameter: nn.Parameter, held: WeightStorage | Tensor) -> None:
    """Hold the same weight in another way. Unlike after an assignment, a stand-in's earlier views follow it."""
    earlier = storage_of(parameter)
    if isinstance(held, WeightStorage):
        lazy_parameter(parameter, held)
        if earlier is not None:
            earlier.successor = held
    else:
        make_plain(parameter, held)
        if earlier is not None:
            earlier.plain = held


def make_plain(parameter: nn.Parameter, values: Tensor) -> None:
    """Give a parameter or a stand-in these values. In place, as `lazy_parameter` is."""
    if not isinstance(parameter, LazyParameter):
        parameter.data = values
        return
    with torch.inference_mode(False):
        plain = nn.Parameter(torch.empty(0, device="cpu"), parameter.requires_grad)
        plain.data = values
    _swap(parameter, plain)


def _swap(kept: Any, other: Any) -> None:
    """As `torch.utils.swap_tensors`, but `kept` keeps its weak references, attributes, gradient and hooks."""
    grad, hooks, late_hooks = kept.grad, kept._backward_hooks, kept._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(kept, other)
    kept.__class__, other.__class__ = other.__class__, kept.__class__
    ours, theirs = ({n: vars(t).pop(n) for n in ("_content", "is_view") if n in vars(t)} for t in (kept, other))
    vars(kept).update(theirs)
    vars(other).update(ours)
    if grad is not None and grad.shape == kept.shape:
        kept.grad = grad.to(kept.dtype)
    if hooks:
        kept._backward_hooks = hooks
    if late_hooks:
        kept._post_accumulate_grad_hooks = late_hooks
    if other.requires_grad:  # an earlier graph may still lead there
        other.register_hook(_refuse_stale_gradient)


def _refuse_stale_gradient(grad: Tensor) -> None:
    raise RuntimeError(
        "An expert weight was read from its file, or changed its format, between this backward pass and its forward "
        "pass, and would not get this gradient. Run the forward pass again."
    )


def _before_assignment(target: Tensor, source: Tensor) -> bool:
    """`target.data = source` copies `source`'s address, and this check is all that it dispatches first."""
    with torch._C.DisableTorchFunction():  # which must not swap a tensor that torch is working on
        if isinstance(source, LazyParameter) and source is not target:
            source.data = _lasting_values(source)
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# Only tensors with a `__torch_dispatch__` have this key.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _before_assignment, "PythonTLSSnapshot")
