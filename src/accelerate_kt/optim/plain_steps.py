"""Runs optimizers that cannot take sharded tensors, such as 8-bit AdamW and Adafactor, with one process's results.

Such an optimizer steps each sharded parameter apart, on a plain tensor:

- Of grouped experts, each rank steps its own, where that changes nothing: no block of 8-bit state spans two experts.
- Any other parameter is gathered, one at a time, and stepped whole by the one rank that keeps its state.
"""

import functools
import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from accelerate_kt.distributed.groups import MESH_NAMES, expert_parallel_group
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.optim.parameters import parameters_of
from accelerate_kt.optim.step_hooks import Position, step_apart
from accelerate_kt.patches.instances import ADAFACTOR_RMS
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.overriding import overridden
from accelerate_kt.utils.record import record_of, update_record


class _Kind(NamedTuple):
    """A family of optimizers that treat each parameter on its own."""

    can_split: Callable[[Any, int], bool]  # whether this optimizer may get some experts of a stack, each of this size
    takes_rms: bool = False  # over the whole stack


def _bitsandbytes_can_split(optimizer: Any, size: int) -> bool:
    is_elementwise = optimizer.args.max_unorm == 0 and optimizer.optimizer_name != "ademamix"
    return is_elementwise and size % 256 == 0 and size >= optimizer.args.min_8bit_size


_KINDS = {
    ("bitsandbytes", "Optimizer8bit"): _Kind(_bitsandbytes_can_split),  # the base of its paged and 32-bit ones too
    ("torchao", "_AdamBase"): _Kind(lambda optimizer, size: size % optimizer.block_size == 0 and size >= 4096),
    ("transformers", "Adafactor"): _Kind(lambda optimizer, size: True, takes_rms=True),
    ("torch", "Adafactor"): _Kind(lambda optimizer, size: False),
}


def allow_plain_steps(optimizer: Optimizer) -> None:
    """Let the optimizer train a model with split experts, if it is one that needs plain tensors. Safe to repeat."""
    names = [(base.__module__.partition(".")[0], base.__name__) for base in type(optimizer).__mro__]
    kind = next((_KINDS[name] for name in names if name in _KINDS), None)
    if kind is None or plain_steps_of(optimizer):
        return
    require(Feature.OPTIMIZERS)
    if any(state and isinstance(parameter, DTensor) for parameter, state in optimizer.state.items()):
        raise ValueError(
            f"This {type(optimizer).__name__} has state from before `prepare`, which cannot be split between ranks. "
            "Prepare a new one, and then resume with `load_state`."
        )
    update_record(optimizer, plain_steps=(steps := PlainSteps(optimizer, kind)))
    step_apart(optimizer, lambda parameter: isinstance(parameter, DTensor), steps.step)
    if count := sum(steps.owner_of(parameter) is not None for parameter in parameters_of(optimizer)):
        announce(
            f"{type(optimizer).__name__} cannot step parts of a tensor. So in each step {count} sharded parameters are "
            "gathered, one at a time, and updated by the rank that keeps their state. The results are one process's."
        )


def plain_steps_of(optimizer: Optimizer) -> "PlainSteps | None":
    """Return what steps this optimizer's sharded parameters, or None if it does so itself."""
    return record_of(getattr(optimizer, "optimizer", optimizer)).get("plain_steps")


class PlainSteps:
    """Steps one optimizer's sharded parameters. Their state is plain, and stays in `optimizer.state`."""

    def __init__(self, optimizer: Optimizer, kind: _Kind) -> None:
        self._optimizer, self._kind, self._ranks = optimizer, kind, expert_parallel_group()
        self._owners: dict[Tensor, int] = {}

    def is_split(self, parameter: Tensor) -> bool:
        """Whether each rank steps its own experts of this parameter, and has their state."""
        is_stack = isinstance(parameter, DTensor) and parameter.device_mesh.mesh_dim_names == MESH_NAMES
        return is_stack and parameter.ndim == 3 and self._kind.can_split(self._optimizer, parameter.shape[1:].numel())

    def owner_of(self, parameter: Tensor) -> int | None:
        """Return the rank that steps this parameter whole, and has its state. None if it is not gathered."""
        if not self._is_gathered(parameter):
            return None
        if parameter not in self._owners:  # each in turn goes to the rank with the least, so a new group moves none
            loads = [0] * self._ranks.size
            for each in filter(self._is_gathered, parameters_of(self._optimizer)):
                self._owners[each] = loads.index(min(loads))
                loads[self._owners[each]] += each.numel()
        return self._owners[parameter]

    def _is_gathered(self, parameter: Tensor) -> bool:
        return isinstance(parameter, DTensor) and not self.is_split(parameter)

    def step(self, parameter: Tensor, position: Position) -> None:
        """Step one sharded parameter. Collective."""
        shard, grad, owner = local(parameter), cast(DTensor, parameter.grad), self.owner_of(parameter)
        if owner is None:
            rms = functools.partial(self._rms_over_ranks, parameter.numel())
            with ADAFACTOR_RMS.during(self._optimizer, rms) if self._kind.takes_rms else nullcontext():
                if shard.numel() or self._kind.takes_rms:
                    self._step_on(parameter, position, shard, local(grad))
            return
        mesh = grad.device_mesh  # from whose device FSDP2 may have offloaded both
        whole, whole_grad = (cast(DTensor, t.detach().to(mesh.device_type)).full_tensor() for t in (parameter, grad))
        if owner == self._ranks.rank:
            self._step_on(parameter, position, stepped := whole.to(shard.device), whole_grad.to(shard.device))
            whole.copy_(stepped)
        dist.broadcast(whole, owner, group=self._ranks.group if whole.is_cpu else None)
        shard.copy_(local(distribute_tensor(whole, mesh, cast(DTensor, parameter).placements, src_data_rank=None)))

    def _step_on(self, parameter: Tensor, position: Position, values: Tensor, grad: Tensor) -> None:
        """Run the optimizer's own code on `values` alone, in place, with the parameter's state and settings."""
        optimizer, (number, index) = self._optimizer, position
        plain, skipped = nn.Parameter(values.detach()), torch.empty(0, device="cpu")
        plain.grad = grad
        # It keeps its position, by which bitsandbytes looks up a parameter's own settings.
        groups: list[dict[str, Any]] = [group | {"params": []} for group in optimizer.param_groups]
        groups[number]["params"] = [*[skipped] * index, plain]
        if (manager := vars(optimizer).get("mng")) and id(parameter) in manager.pid2config:
            manager.index2config[position] = manager.pid2config[id(parameter)]
        optimizer.state[plain] = optimizer.state[parameter] if values.numel() else {}
        try:
            with overridden(optimizer, param_groups=groups):
                inspect.unwrap(type(optimizer).step)(optimizer)  # without the hooks, which have run for this step
        finally:
            del optimizer.state[plain]
        if not plain.is_set_to(values):
            values.copy_(plain)

    def _rms_over_ranks(self, count: int, part: Tensor) -> Tensor:
        squares = torch.linalg.vector_norm(part, dim=-1).double().square().sum()
        dist.all_reduce(squares, group=self._ranks.group)
        return (squares.sqrt() / math.sqrt(count)).to(part.dtype)
