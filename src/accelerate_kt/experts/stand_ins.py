"""Parameters with a weight's shape and type, whose values are elsewhere: still in a file, or quantised.

PEFT, Trainer and optimizers see an ordinary parameter. Any operation on the values gets the real ones. The memory
behind a stand-in is a single NaN, so that code which got around that could not pass for right.
"""

import dataclasses
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_FACTS = frozenset(
    {
        *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__"),
        *("dtype", "itemsize", "element_size", "nbytes"),
        *("device", "get_device", "layout", "is_floating_point", "is_complex", "is_meta", "is_cpu", "is_cuda"),
        *("is_sparse", "is_nested", "is_quantized", "requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf"),
        *("_version", "__hash__", "_has_compatible_shallow_copy_type"),
        "untyped_storage",  # by which libraries tell tensors apart
    }
)
_PLACES = frozenset({"data_ptr", "storage", "storage_offset", "stride"})
_CASTS = frozenset({"to", "cpu", "float", "double", "half", "bfloat16"})
_WRITES = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__set__"})
_SLICES = frozenset({"__getitem__", "__iter__", "select", "narrow", "chunk", "split", "unbind"})
_EXPOSURES = frozenset({"data", "is_contiguous", "numpy", "__array__", "__dlpack__"})  # of memory, to other code


@dataclasses.dataclass(eq=False, kw_only=True)
class Content(ABC):
    """Shared by a parameter and its detached views."""

    is_in_memory: ClassVar[bool] = False  # and loses nothing, so that it is quick to widen for each use
    shape: torch.Size
    dtype: torch.dtype
    plain: Tensor | None = None  # once it is an ordinary tensor
    views: list[weakref.ref[Any]] = dataclasses.field(default_factory=list, init=False)

    @abstractmethod
    def values(self) -> Tensor: ...

    @abstractmethod
    def stays_after(self, is_write: bool) -> bool:
        """Whether it is still a stand-in after being used."""

    @property
    def guards_copies(self) -> bool:
        """torch then refuses a write to a copy or to a view of one, which would be lost."""
        return True

    def copy(self) -> Tensor:
        with torch.inference_mode() if self.guards_copies else nullcontext():
            return self.values()

    def cast(self, dtype: torch.dtype) -> Self:
        return dataclasses.replace(self, dtype=dtype)


class StandIn(nn.Parameter):
    content: Content

    def __new__(cls, content: Content, requires_grad: bool) -> "StandIn":
        return stand_in_for(nn.Parameter(torch.empty(0, device="cpu"), requires_grad), content)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self.content).__name__} weights of shape {tuple(self.shape)}, standing for {self.dtype}"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if (content := content_of(self)) is None:
            return self.__deepcopy__(memo)
        return memo.setdefault(id(self), StandIn(content.cast(content.dtype), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(_real(self, False).detach().clone(), self.requires_grad).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, verb = kwargs or {}, getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if verb in ("__get__", "__set__") else verb  # type: ignore[attr-defined]
        first = args[0] if args else kwargs.get("tensor")
        content = content_of(first)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _FACTS or (content and name in _PLACES and content.stays_after(False)):
                return func(*args, **kwargs)
            if content and (answer := _unread_answer(func, name, first, args[1:], kwargs)) is not NotImplemented:
                return answer
        is_write = verb in _WRITES or (verb.endswith("_") and not verb.endswith("__"))
        is_write |= bool(content and not content.guards_copies and verb in _SLICES)
        only_reads = not (is_write or name in _PLACES or name in _EXPOSURES)
        if content and content.is_in_memory and only_reads and args and not _records_grad(first):
            return _on_a_copy(first, lambda values: func(values, *args[1:], **kwargs))
        written = {id(leaf) for leaf in tree_leaves([first if is_write else None, kwargs.get("out")])}
        args, kwargs = tree_map_only(StandIn, lambda each: _real(each, id(each) in written), (args, kwargs))
        return func(*args, **kwargs)


def _unread_answer(func: Any, name: str, first: StandIn, args: Any, kwargs: Any) -> Any:
    """The result of an operation that need not read the values, or `NotImplemented`."""
    content, verb = first.content, getattr(func, "__name__", "")
    if (verb, name) == ("__set__", "data") and (other := content_of(args[0])):
        stand_in_for(first, other)
        return None
    # `other.data = x` never asks `x`, so `.data` gives real values wherever they would stay.
    if name == "detach" or ((verb, name) == ("__get__", "data") and content.stays_after(False)):
        view = StandIn(content, False)
        content.views = [*(each for each in content.views if each() is not None), weakref.ref(view)]
        return view
    if name == "is_contiguous" and content.stays_after(False):
        if is_view := any(each() is first for each in content.views):
            make_plain(first, _real(first, False).clone())  # safetensors asks this, and then reads its memory
        return is_view
    if name in _CASTS and (result := func(torch.empty(0, dtype=content.dtype, device="cpu"), *args, **kwargs)).is_cpu:
        if result.dtype == content.dtype and not kwargs.get("copy"):
            return first
        if result.is_floating_point() and not _records_grad(first):
            return StandIn(content.cast(result.dtype), False)
    return NotImplemented


def _records_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def content_of(tensor: Any) -> Content | None:
    """None for an ordinary tensor, which a stand-in becomes once one of its views has."""
    if isinstance(tensor, StandIn) and tensor.content.plain is not None:
        make_plain(tensor, tensor.content.plain)
    return tensor.content if isinstance(tensor, StandIn) else None


def stand_in_for(parameter: Any, content: Content) -> StandIn:
    """In place, as `make_plain` is: an optimizer may hold the parameter."""
    make_plain(parameter, torch.full((), math.nan, dtype=content.dtype, device="cpu").expand(content.shape))
    parameter.__class__, parameter.content = StandIn, content
    return parameter


def make_plain(parameter: nn.Parameter, values: Tensor) -> None:
    vars(parameter).pop("content", None)
    parameter.__class__ = nn.Parameter
    parameter.data = values


def _real(stand_in: StandIn, is_write: bool) -> Tensor:
    if (content := content_of(stand_in)) is None:
        return stand_in
    if content.stays_after(is_write):
        return content.copy()
    with torch.inference_mode(False):
        return _become(stand_in, content.values())


def _on_a_copy(stand_in: StandIn, use: Callable[[Tensor], Any]) -> Any:
    """If the result is a view, through which the caller may write, the copy becomes the weight."""
    with torch.inference_mode(False):
        values = stand_in.content.values()
    result = use(values)
    if any(isinstance(leaf, Tensor) and torch._C._is_alias_of(leaf, values) for leaf in tree_leaves(result)):  # type: ignore[attr-defined]
        _become(stand_in, values)
    return result


def _become(stand_in: StandIn, values: Tensor) -> Tensor:
    content = stand_in.content
    content.plain = values
    for each in (stand_in, *(view() for view in content.views)):
        if getattr(each, "content", None) is content:
            make_plain(each, values)  # type: ignore[arg-type]
    return stand_in
