"""Taking parallel wrappers off a model, at every depth, without changing the model.

The result is a second tree over the same tensors. Only a module that has to differ, and the modules above it, are
copied, and never deeply: they may hold process groups, and weights that fit in memory once.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from accelerate_kt.patching.checks import marker, require
from accelerate_kt.patching.requirements import Feature

_PARALLEL_CLASSES = (
    "torch.nn.parallel.DistributedDataParallel",
    "torch.nn.parallel.DataParallel",
    "torch.distributed.fsdp.FullyShardedDataParallel",
    "deepspeed.runtime.engine.DeepSpeedEngine",
    "torch_xla.experimental.spmd_fully_sharded_data_parallel.SpmdFullyShardedDataParallel",
)


def unwrap_top(upstream: Callable[..., nn.Module], model: nn.Module, keep_fp32: bool, keep_compile: bool) -> nn.Module:
    """Remove the outer wrappers as upstream does, but without rewiring a compiled model."""
    if keep_compile and _is_compiled(model):
        return _compile_like(model, upstream(model, keep_fp32, False))
    return upstream(model, keep_fp32, keep_compile)


def unwrap_everywhere(model: nn.Module, keep_fp32: bool, keep_compile: bool) -> nn.Module:
    """Return the model without parallel wrappers at any depth. It shares its tensors with `model`."""
    require(Feature.UNWRAPPING)
    graph = _Graph(model, keep_compile)
    changed = graph.with_ancestors(
        [
            key
            for key, module in graph.modules.items()
            if key in graph.wrapped
            or (not keep_fp32 and _has_own(module, "_original_forward"))
            or (not keep_compile and marker(module, "_compiled_call_impl") is not None)
        ]
    )
    # All copies exist before any is linked to its children, since a child may refer back to its parent.
    copies = {
        key: _copy(graph.modules[key], keep_fp32)
        for key in changed
        if key not in graph.wrapped and not _is_compiled(graph.modules[key])
    }
    results = {key: module for key, module in graph.modules.items() if key not in changed} | copies

    def result_of(module: nn.Module) -> nn.Module:
        layers = []
        while id(module) not in results:
            layers.append(module)
            module = graph.inner_modules(module)[0]
        result = results[id(module)]
        for layer in reversed(layers):
            result = results[id(layer)] = result if id(layer) in graph.wrapped else _compile_like(layer, result)
        return result

    for copy in copies.values():
        vars(copy)["_modules"] = {
            name: None if child is None else result_of(child) for name, child in copy._modules.items()
        }
    return result_of(model)


class _Graph:
    """Every module under a root, each visited once. Keys are ids, as a module may define its own equality."""

    def __init__(self, root: nn.Module, keep_compile: bool) -> None:
        self.modules: dict[int, nn.Module] = {}
        self.wrapped: dict[int, nn.Module] = {}  # from each wrapper that goes to the module inside it
        self._parents: dict[int, list[int]] = defaultdict(list)
        self._keep_compile = keep_compile
        self._parallel_classes = _loaded_classes(*_PARALLEL_CLASSES)
        self._path: dict[int, Iterator[nn.Module]] = {}  # from the root down, each with the children left to visit

        self._enter(root)
        while self._path:  # not by recursion, which would limit the depth
            parent, children = self._path.popitem()
            if (child := next(children, None)) is not None:
                self._path[parent] = children
                self._parents[id(child)].append(parent)
                if id(child) not in self.modules:
                    self._enter(child)

    def inner_modules(self, module: nn.Module) -> list[nn.Module]:
        if id(module) in self.wrapped:
            return [self.wrapped[id(module)]]
        if isinstance(module, torch.jit.ScriptModule):  # its children are fixed in its compiled code
            return []
        return [child for child in module._modules.values() if child is not None]

    def with_ancestors(self, keys: list[int]) -> set[int]:
        found, pending = set(keys), list(keys)
        while pending:
            new = set(self._parents[pending.pop()]) - found
            found |= new
            pending += new
        return found

    def _enter(self, module: nn.Module) -> None:
        self.modules[id(module)] = module
        if (inner := self._inside_wrapper(module)) is not None:
            self.wrapped[id(module)] = inner
        self._path[id(module)] = iter(self.inner_modules(module))

    def _inside_wrapper(self, module: Any) -> nn.Module | None:
        # `compile_regions` returns a compiled copy of the tree, which names the original `_orig_mod` too.
        if not self._keep_compile and (_is_compiled(module) or _has_own(module, "_orig_mod")):
            return module._orig_mod
        if issubclass(type(module), self._parallel_classes):
            return module.module
        if (
            _is_plain_wrapper(module) and id(module.module) not in self._path
        ):  # a reference to an ancestor wraps nothing
            return module.module
        return None


def _has_own(module: nn.Module, name: str) -> bool:
    """Whether the module itself has an attribute. With `hasattr`, a wrapper would answer for the module inside."""
    return marker(SimpleNamespace(**vars(module)), name) is not None


def _is_plain_wrapper(module: nn.Module) -> bool:
    """Whether a module is a plain wrapper: it has no tensors, and its only child is named `module`."""
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule):
        return False
    if [name for name, child in module._modules.items() if child is not None] != ["module"]:
        return False
    own = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    return not any(isinstance(value, torch.Tensor) for value in own)


def _loaded_classes(*paths: str) -> tuple[type, ...]:
    """Return those of the named classes that are imported. The others have no instances, and are slow to import."""
    places = (path.rpartition(".") for path in paths)
    return tuple(found for module, _, name in places if (found := getattr(sys.modules.get(module), name, None)))


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, _loaded_classes("torch._dynamo.eval_frame.OptimizedModule"))


def _compile_like(compiled: Any, module: nn.Module) -> nn.Module:
    """Compile `module` with the settings of `compiled`."""
    return compiled if compiled._orig_mod is module else compiled.dynamo_ctx(module)


def _copy(module: nn.Module, keep_fp32: bool) -> nn.Module:
    """Copy a module shallowly. It shares the dictionaries of parameters and buffers, so it sees FSDP's swaps."""
    copy = object.__new__(type(module))
    attributes = vars(copy)
    attributes.update({name: _rebind(value, module, copy) for name, value in vars(module).items()})
    for name in ("_compiled_call_impl", "_orig_mod"):  # both lead back into the wrapped tree
        attributes.pop(name, None)
    if not keep_fp32 and "_original_forward" in attributes:
        before_autocast = attributes.pop("_original_forward")
        if hasattr(copy.forward, "__wrapped__"):  # if not, it is no longer autocast's but someone's replacement
            attributes["forward"] = before_autocast
        if copy.forward == MethodType(type(copy).forward, copy):
            attributes.pop("forward", None)
    if isinstance(module, _loaded_classes("torch.distributed.fsdp.FSDPModule")):
        from torch.distributed._composable_state import _insert_module_state

        _insert_module_state(copy, module._get_fsdp_state())  # type: ignore[operator]  # FSDP2 looks it up by identity
    return copy


def _rebind(value: Any, module: nn.Module, copy: nn.Module) -> Any:
    """Point an attribute that refers to `module` at `copy`, such as the `forward` that autocast or a hook has set."""
    if value is module:
        return copy
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(value.__func__, copy)
    if type(value) is partial:
        function, *args = (_rebind(part, module, copy) for part in (value.func, *value.args))
        rebound = partial(function, *args, **{key: _rebind(part, module, copy) for key, part in value.keywords.items()})
        vars(rebound).update({name: _rebind(part, module, copy) for name, part in vars(value).items()})
        return rebound
    return value
