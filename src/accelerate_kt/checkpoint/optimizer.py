"""Saving and loading an optimizer's state by parameter name, in the shapes that it has in one process.

So a checkpoint loads on any number of ranks, however they divide that state. Whatever takes a `Storage` is collective.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import fsdp2_canonicalize_names
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accelerate_kt.checkpoint.state_dict import buffer_for, is_here
from accelerate_kt.checkpoint.storage import KeyPath, Spec, Storage, Target, flatten, map_torch_file, unflatten
from accelerate_kt.distributed.groups import Ranks, expert_parallel_group
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.moe.parallel.sharding import local, owner_of
from accelerate_kt.moe.weights.lazy import as_shard
from accelerate_kt.optim.parameters import parameters_of
from accelerate_kt.optim.plain_steps import plain_steps_of

State = dict[str, Any]  # one parameter's
_TABLES = ("qmap", "qmap1", "qmap2")  # in 8-bit state, the tensors that do not grow with the number of experts


def save_optimizer(storage: Storage, model: nn.Module, optimizer: Optimizer) -> None:
    """Write an optimizer's state, keyed by parameter name."""
    parameters, indexed = _optimized_parameters(model, optimizer), optimizer.state_dict()
    names, steps, states = list(parameters), plain_steps_of(optimizer), {}
    for index, (name, parameter) in enumerate(parameters.items()):
        state = _unwrapped(indexed["state"].get(index, {}))
        if steps and steps.is_split(parameter):
            state = _joined(state, len(parameter))
        if state and is_here(parameter):
            states[name] = state
    groups = [{**group, "params": [names[index] for index in group["params"]]} for group in indexed["param_groups"]]
    storage.write({"state": states, "param_groups": groups})


def optimizer_loader(storage: Storage, model: nn.Module, optimizer: Optimizer) -> Callable[[], None]:
    """Check the stored parameter groups against the optimizer's, and return the function that loads its state."""
    specs = storage.open()
    groups = _saved_groups(storage, specs, optimizer)
    keys = [key for group in groups for key in group["params"]]  # numbers, if one plain process saved them
    parameters, steps = _optimized_parameters(model, optimizer), plain_steps_of(optimizer)
    if any(isinstance(key, str) and key != name for key, name in zip(keys, parameters, strict=True)):
        raise _other_groups(storage)
    by_key = dict(zip(map(str, keys), parameters.values(), strict=True))

    def target(path: KeyPath, spec: Spec | None) -> Target:
        parameter = by_key[path[1]]
        if steps is None or not isinstance(parameter, DTensor):
            return Target(buffer_for(spec, parameter), owner_of(parameter))
        if (owner := steps.owner_of(parameter)) is not None:
            is_elsewhere = owner != Ranks().rank
            return Target(buffer_for(spec._replace(shape=torch.Size([0])) if spec and is_elsewhere else spec), owner)
        if spec is not None and _grows_with_experts(path, spec.shape) and _is_chunked(spec.shape[0], len(parameter)):
            rows = len(expert_parallel_group().parts(spec.shape[0])[Ranks().rank])
            part = torch.empty(rows, *spec.shape[1:], dtype=spec.dtype, device="cpu")
            return Target(as_shard(part, spec.shape, expert_parallel_group()))
        return Target(buffer_for(spec))

    def held(state: State, parameter: Tensor) -> State:
        if steps is None or not steps.is_split(parameter):
            return _wrapped(state, optimizer, parameter, parameter.shape)
        shape = local(parameter).shape
        return _wrapped(_own_part(state, len(parameter)), optimizer, parameter, shape) if shape[0] else {}

    @torch.no_grad()
    def load() -> None:
        optimizer.state.clear()  # or the rank would hold two copies
        # The checkpoint says which state exists. An expert that has had no tokens yet may have none.
        targets = {path: target(path, spec) for path, spec in specs.items() if path[0] == "state"}
        saved = unflatten(storage.read(targets)).get("state", {})
        state = {key: held(saved[str(key)], by_key[str(key)]) for key in keys if str(key) in saved}
        optimizer.load_state_dict({"state": state, "param_groups": groups})

    return load


def whole_file_loader(storage: Storage, optimizer: Optimizer, **options: Any) -> Callable[[], None]:
    """Like `optimizer_loader`, but for one process, whose optimizer may span models and keep any kind of state."""
    specs = storage.open()
    keys = [key for group in _saved_groups(storage, specs, optimizer) for key in group["params"]]
    for key, parameter in zip(keys, parameters_of(optimizer), strict=True):
        if (spec := specs.get(("state", str(key), "exp_avg"))) and spec.shape != parameter.shape:
            raise _other_groups(storage)  # torch does not check, and its fused step would write out of bounds

    def load() -> None:
        saved = map_torch_file(storage.path, **options | {"mmap": False})
        saved.setdefault("state", {})  # ranks leave out an empty one
        for key, parameter in zip(keys, parameters_of(optimizer), strict=True):
            if key in saved["state"]:
                saved["state"][key] = _wrapped(saved["state"][key], optimizer, parameter, parameter.shape)
        optimizer.load_state_dict(saved)

    return load


def map_optimizer_file(path: Path, **options: Any) -> dict[str, Any]:
    """Memory-map an optimizer's file, as ranks write it. `options` go to `torch.load`."""
    saved = map_torch_file(path, **options)
    return saved | {"state": {key: _unwrapped(state) for key, state in saved.get("state", {}).items()}}


def _optimized_parameters(model: nn.Module, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    reshard(model)
    names = {parameter: name for name, parameter in fsdp2_canonicalize_names(dict(model.named_parameters())).items()}
    if any(parameter not in names for parameter in parameters_of(optimizer)):
        raise ValueError("This optimizer holds parameters of another model. Give each model an optimizer of its own.")
    return {names[parameter]: parameter for parameter in parameters_of(optimizer)}


def _saved_groups(storage: Storage, specs: dict[KeyPath, Spec | None], optimizer: Optimizer) -> list[dict[str, Any]]:
    """Read the stored parameter groups, and raise unless they have the sizes of the optimizer's."""
    targets = {path: Target(buffer_for(spec)) for path, spec in specs.items() if path[0] == "param_groups"}
    groups = unflatten(storage.read(targets)).get("param_groups", [])
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in optimizer.param_groups]:
        raise _other_groups(storage)
    return groups


def _other_groups(storage: Storage) -> ValueError:
    return ValueError(
        f"The optimizer in {storage.path} has other parameter groups than this one. Build it as it was when saved."
    )


def _is_torchao(value: object) -> bool:
    return any(base.__module__.startswith("torchao.optim.") for base in type(value).__mro__)


def _unwrapped(state: Any) -> Any:
    """Replace each of torchao's quantized moments by a dictionary of the plain tensors inside it."""
    if not isinstance(state, dict):
        return state
    return {key: {n: getattr(v, n) for n in v.tensor_attrs} if _is_torchao(v) else v for key, v in state.items()}


def _wrapped(state: State, optimizer: Optimizer, parameter: Tensor, shape: torch.Size) -> State:
    """Undo `_unwrapped`, for the state of a tensor of `shape`. The optimizer names the class, and not the file."""
    inner: Any = getattr(optimizer, "optimizer", optimizer)
    for key, parts in state.items() if _is_torchao(inner) else ():
        if isinstance(parts, dict):
            like = torch.empty((), dtype=parameter.dtype, device=parameter.device).expand(shape)
            state[key] = inner._new_buffer(like, key == "exp_avg")
            for name, values in parts.items():
                if getattr(getattr(state[key], name, None), "shape", None) != values.shape:
                    raise ValueError("The saved optimizer has other bits or blocks. Build it as it was when saved.")
                getattr(state[key], name).copy_(values)
    return state


def _grows_with_experts(path: KeyPath, shape: torch.Size) -> bool:
    return bool(shape) and path[-1] not in _TABLES


def _is_chunked(rows: int, experts: int) -> bool:
    """Whether `Shard(0)` gives each rank the rows of its own experts, in a tensor with so many for all."""
    ranks = expert_parallel_group()
    return len(ranks.parts(rows)[0]) * experts == len(ranks.parts(experts)[0]) * rows


def _joined(state: State, experts: int) -> State:
    """Turn the state of this rank's experts into its part of the whole stack's. Collective."""
    ranks, own = expert_parallel_group(), flatten(state)
    specs = {path: Spec(v.shape, v.dtype) for path, v in own.items() if isinstance(v, Tensor)}
    counts = [len(part) for part in ranks.parts(experts)]
    for path, (shape, dtype) in ranks.broadcast(specs).items():  # a rank without experts has no state
        if _grows_with_experts(path, shape):
            each = torch.Size([shape[0] // counts[0], *shape[1:]])
            part = own.get(path, torch.empty(0, *shape[1:], dtype=dtype, device="cpu"))
            if _is_chunked(experts * each[0], experts):
                own[path] = as_shard(part, torch.Size([experts * each[0], *shape[1:]]), ranks)
            else:
                stack = as_shard(part.view(counts[ranks.rank], *each), torch.Size([experts, *each]), ranks)
                own[path] = stack.full_tensor().flatten(0, 1)
    return unflatten({path: value for path, value in own.items() if ranks.rank == 0 or isinstance(value, DTensor)})


def _own_part(state: State, experts: int) -> State:
    """Undo `_joined`."""
    own, flat = expert_parallel_group().parts(experts)[Ranks().rank], flatten(state)
    for path, value in flat.items():
        if isinstance(value, DTensor):
            flat[path] = value.to_local()
        elif isinstance(value, Tensor) and _grows_with_experts(path, value.shape):
            flat[path] = value.unflatten(0, (experts, -1))[own.start : own.stop].flatten(0, 1).clone()
    return unflatten(flat)
