"""Parameters with a weight's shape and type, whose values are elsewhere: still in a file, or quantised.

PEFT, Trainer and optimizers see an ordinary parameter. Any operation on the values gets the real ones. The memory
behind a stand-in is a single NaN, so that code which got around that could not pass for right.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_FACTS = frozenset(
    {
        *(
            "shape",
            "size",
            "ndim",
            "dim",
            "numel",
            "nelement",
            "__len__",
            "dtype",
            "itemsize",
            "element_size",
            "nbytes",
        ),
        *("device", "get_device", "layout", "is_floating_point", "is_complex", "is_meta", "is_cpu", "is_cuda"),
        *("is_sparse", "is_nested", "is_quantized", "requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf"),
        *("_version", "__hash__", "_has_compatible_shallow_copy_type"),
    }
)
_PLACES = frozenset({"data_ptr", "untyped_storage", "storage", "storage_offset", "stride", "is_contiguous"})
_CASTS = frozenset({"to", "cpu", "float", "double", "half", "bfloat16"})
_WRITES = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__set__"})


@dataclasses.dataclass(eq=False, kw_only=True)
class Content(ABC):
    """Shared by a parameter and its detached views."""

    shape: torch.Size
    dtype: torch.dtype
    plain: Tensor | None = None  # once it is an ordinary tensor

    @abstractmethod
    def values(self) -> Tensor: ...

    @abstractmethod
    def stays_after(self, is_write: bool) -> bool:
        """Whether it is still a stand-in after being used."""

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
        return nn.Parameter(_real(self, False).detach(), self.requires_grad).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, verb = kwargs or {}, getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if verb in ("__get__", "__set__") else verb  # type: ignore[attr-defined]
        first = args[0] if args else kwargs.get("tensor")
        content = content_of(first)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _FACTS or (content and name in _PLACES and content.stays_after(False)):
                return func(*args, **kwargs)
            if content and verb == "__set__" and name == "data" and (other := content_of(args[1])):
                stand_in_for(first, other)
                return None
            if content and verb != "__set__" and name in ("data", "detach"):
                return StandIn(content, False)
            if content and name in _CASTS:
                result = func(torch.empty(0, dtype=content.dtype, device="cpu"), *args[1:], **kwargs)
                if result.is_cpu and result.dtype == content.dtype and not kwargs.get("copy"):
                    return first
                if (
                    result.is_cpu
                    and result.is_floating_point()
                    and not (first.requires_grad and torch.is_grad_enabled())
                ):
                    return StandIn(content.cast(result.dtype), False)
        is_write = verb in _WRITES or (verb.endswith("_") and not verb.endswith("__"))
        written = {id(leaf) for leaf in tree_leaves([first if is_write else None, kwargs.get("out")])}
        args, kwargs = tree_map_only(StandIn, lambda each: _real(each, id(each) in written), (args, kwargs))
        return func(*args, **kwargs)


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
        return content.values()
    with torch.inference_mode(False):
        content.plain = content.values()
    make_plain(stand_in, content.plain)
    return stand_in
