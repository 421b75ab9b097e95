"""A parameter with a weight's shape and dtype and no memory, whose values are on disk, downcast or quantized.

PEFT, Trainer and optimizers see an ordinary parameter, and every operation on it gets real values from its
`WeightStorage`. The weight becomes plain if that changes its values, keeps their address or records their gradient.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

from accelerate_kt.distributed.groups import ExpertParallelGroup
from accelerate_kt.patches.instances import DATA_ASSIGNMENT, PARAMETER_CLASS, STORAGE_CLASS

if TYPE_CHECKING:
    from accelerate_kt.moe.weights.states import WeightStorage

_METADATA_METHODS = frozenset(
    {
        *("size", "dim", "numel", "nelement", "__len__", "element_size", "stride", "storage_offset", "get_device"),
        *("is_floating_point", "is_complex", "is_inference", "requires_grad_", "__hash__"),
        *("register_hook", "register_post_accumulate_grad_hook"),
    }
)
_VALUE_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})  # all others are metadata
_CASTS = frozenset({"to", "cpu", "float", "double", "half", "bfloat16"})


class LazyParameter(nn.Parameter):
    """A parameter whose values are in a `WeightStorage`."""

    _weight_storage: "WeightStorage"
    is_view: bool  # a passing one, as in a state dict, rather than a parameter or a DTensor's local tensor

    def __new__(cls, storage: "WeightStorage", requires_grad: bool, is_view: bool = False) -> "LazyParameter":
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, storage.shape, dtype=storage.dtype, device=torch.device("cpu"), requires_grad=requires_grad
            )
        self._weight_storage, self.is_view = storage, is_view
        return self

    @property
    def weight_storage(self) -> "WeightStorage":
        """The weight's present storage, after any moves that were made through another view of it."""
        while self._weight_storage.successor is not None:
            self._weight_storage = self._weight_storage.successor
        return self._weight_storage

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyParameter({self.weight_storage.state.value}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if (storage := storage_of(self)) is None:  # then `self` is an ordinary parameter by now
            return self.__deepcopy__(memo)
        return memo.setdefault(id(self), LazyParameter(dataclasses.replace(storage), self.requires_grad, self.is_view))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return nn.Parameter(self.weight_storage.borrow().clone(), self.requires_grad).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_metadata = name in _METADATA_METHODS
        if name in ("__get__", "__set__"):
            is_metadata = (attribute := func.__self__.__name__) not in _VALUE_PROPERTIES  # type: ignore[attr-defined]
            name = attribute if name == "__get__" else f"{attribute}="
        if is_metadata:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "_has_compatible_shallow_copy_type":
            return func(*tree_map_only(LazyParameter, lambda _: torch.empty(0, device="cpu"), args))
        is_method = args and isinstance(args[0], LazyParameter)
        if is_method and (result := _call_without_values(func, name, args, kwargs)) is not NotImplemented:
            return result
        return _call_on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Serve what skips `__torch_function__`: a DTensor around this, `torch.tensor`, `as_tensor` and the like."""
        first, kwargs = args[0], kwargs or {}
        if func is torch.ops.aten.detach.default and first.weight_storage.plain is None:
            return LazyParameter(first.weight_storage, False, first.is_view)
        if func is torch.ops.aten._to_copy.default and not _records_grad(first):
            result = func(torch.empty(0, dtype=first.dtype, device="cpu"), **kwargs)
            (storage := first.weight_storage).reconcile()
            if storage.plain is None and result.is_cpu and _is_other_float(result.dtype, first.dtype):
                return LazyParameter(storage.cast(result.dtype), False, first.is_view)
        args, kwargs = tree_map_only(LazyParameter, lambda each: each.weight_storage.borrow(), (args, kwargs))
        return func(*args, **kwargs)


def lazy_part(tensor: object) -> LazyParameter | None:
    """Return the tensor, or a DTensor's local tensor, if that is a lazy parameter."""
    tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return tensor if isinstance(tensor, LazyParameter) else None


def storage_of(tensor: object) -> "WeightStorage | None":
    """Return the storage of this rank's part of a weight, or None if that is plain, and then an ordinary tensor."""
    if (part := lazy_part(tensor)) is None:
        return None
    storage = part.weight_storage
    sync(part)
    return storage if storage.plain is None else None


def sync(tensor: Tensor) -> None:
    """Turn a lazy parameter into an ordinary one, if its weight is plain already. This changes no state.

    torch does not tell us when other code edits a borrowed copy, so the parameter's class has to catch up later.
    """
    if (part := lazy_part(tensor)) is not None:
        (storage := part.weight_storage).reconcile()
        if storage.plain is not None:
            make_plain(part, storage.plain)


def as_shard(local: "Tensor | WeightStorage", shape: torch.Size, ranks: ExpertParallelGroup) -> DTensor:
    """Wrap this rank's [local experts, ...] as its part of a DTensor of `shape`, which is cut along the experts."""
    if isinstance(local, Tensor):
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, ranks.mesh, [Shard(0)], shape=shape, stride=strides)
    shard = as_shard(torch.empty((), dtype=local.dtype, device="cpu").expand(local.shape), shape, ranks)
    shard._local_tensor = LazyParameter(local, False)  # `from_local` would take a view, and so upcast it
    return shard


def make_lazy(parameter: nn.Parameter, storage: "WeightStorage") -> None:
    """Turn a parameter into a lazy one with this storage, in place. Moves go through states.py, which calls this."""
    is_view = isinstance(parameter, LazyParameter) and parameter.is_view
    _swap(parameter, LazyParameter(storage, parameter.requires_grad, is_view))


def make_plain(parameter: nn.Parameter, values: Tensor) -> None:
    """Turn a parameter into an ordinary one with these values, in place. See `make_lazy`."""
    if not isinstance(parameter, LazyParameter):
        parameter.data = values
        return
    with torch.inference_mode(False):
        plain = nn.Parameter(torch.empty(0, device="cpu"), parameter.requires_grad)
        plain.data = values
    _swap(parameter, plain)


def _swap(kept: Tensor, other: Tensor) -> None:
    """Swap as `torch.utils.swap_tensors` does, but leave `kept` its weak references, attributes, gradient and hooks."""
    grad, hooks, late_hooks = kept.grad, kept._backward_hooks, kept._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(kept, other)
    kept_class = type(kept)
    PARAMETER_CLASS.install(kept, type(other))
    PARAMETER_CLASS.install(other, kept_class)
    names = "_weight_storage", "is_view"
    ours, theirs = ({name: vars(t).pop(name) for name in names if name in vars(t)} for t in (kept, other))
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


def _call_without_values(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Return the result of a method that need not read the values, or `NotImplemented`."""
    first, *others = args
    if name == "data=":
        _assign(first, *others)
        return None
    if name not in ("detach", "data", "untyped_storage", "is_contiguous", "data_ptr", *_CASTS):
        return NotImplemented
    if (storage := storage_of(first)) is None:
        return NotImplemented
    if name in ("detach", "data"):
        return LazyParameter(storage, False, is_view=True)
    if name == "untyped_storage":
        return _identity(storage)
    if name in _CASTS:
        result = func(torch.empty(0, dtype=storage.dtype, device="cpu"), *others, **kwargs)
        if result.is_cpu and result.dtype == storage.dtype and not (kwargs.get("copy") or True in others[1:]):
            return first
        if result.is_cpu and _is_other_float(result.dtype, storage.dtype) and not _records_grad(first):
            return LazyParameter(storage.cast(result.dtype), False, is_view=True)
        return NotImplemented
    # safetensors asks `is_contiguous`, and then reads the memory at `data_ptr`. Others want only an identity, which
    # must not cost a quantized model its format.
    if name == "data_ptr" and storage.is_quantized:
        return _identity(storage).data_ptr()
    if name == "is_contiguous" and not (first.is_view and storage.is_in_memory):
        return not storage.is_quantized
    make_plain(first, _lasting_values(first))
    return NotImplemented


def _call_on_values(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Call `func` with real values in place of each lazy parameter, and keep whatever it writes to them."""
    loans: list[tuple[LazyParameter, Tensor, int]] = []  # each with its borrowed copy, and that copy's version

    def with_values(parameter: LazyParameter) -> Tensor:
        storage = parameter.weight_storage
        trains = _records_grad(parameter) and not storage.is_quantized
        if storage.plain is not None or not storage.is_in_memory or trains:
            make_plain(parameter, storage.to_plain())
            return parameter
        loans.append((parameter, copy := storage.borrow(), copy._version))
        return copy

    args, kwargs = tree_map_only(LazyParameter, with_values, (args, kwargs))
    result = func(*args, **kwargs)
    if written := {id(copy): each for each, copy, version in loans if copy._version != version}:
        result = tree_map_only(Tensor, lambda t: _after_write(written[id(t)], t) if id(t) in written else t, result)
    lenders = [each for each, _, _ in loans]
    del args, kwargs, loans[:]  # our own references would count as borrowers
    for each in lenders:
        if isinstance(each, LazyParameter) and not each.weight_storage.is_borrowed():
            sync(each)
    return result


def _after_write(parameter: LazyParameter, copy: Tensor) -> Tensor:
    """Return the parameter as the result of an in-place operation on its copy, which `set_` can give new memory."""
    if not copy.is_set_to(parameter.weight_storage.borrow()):
        parameter.weight_storage.to_plain()
        make_plain(parameter, copy)
    return parameter


def _assign(target: LazyParameter, values: Tensor) -> None:
    """Carry out `target.data = values`."""
    if isinstance(values, LazyParameter) and (storage := storage_of(values)):
        if storage is not target.weight_storage:
            make_lazy(target, storage)
    else:
        make_plain(target, values)


def _lasting_values(parameter: LazyParameter) -> Tensor:
    """Return values whose address stays valid. A view borrows them, and a parameter is made plain."""
    return parameter.weight_storage.borrow() if parameter.is_view else parameter.weight_storage.to_plain()


def _is_other_float(dtype: torch.dtype, present: torch.dtype) -> bool:
    return dtype != present and dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def _records_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _Identity(torch.UntypedStorage):
    """What `untyped_storage()` gives, by which libraries tell tensors apart and size their files. It holds nothing."""

    claimed_bytes: int

    def nbytes(self) -> int:
        return self.claimed_bytes


def _identity(storage: "WeightStorage") -> torch.UntypedStorage:
    if storage.identity is None:
        storage.identity = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()  # which cannot grow
        STORAGE_CLASS.install(storage.identity, _Identity)
        vars(storage.identity)["claimed_bytes"] = storage.shape.numel() * storage.dtype.itemsize
    return storage.identity


def _before_assignment(target: Tensor, source: Tensor) -> bool:
    """Give a lazy `source` real memory before `target.data = source` copies its address.

    This check of their types is all that such an assignment dispatches.
    """
    with torch._C.DisableTorchFunction():  # which must not swap a tensor that torch is working on
        if isinstance(source, LazyParameter) and source is not target:
            source.data = _lasting_values(source)
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)


DATA_ASSIGNMENT.install(_before_assignment)
