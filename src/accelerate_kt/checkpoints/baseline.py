"""Which weights are still exactly as `prepare` left them. Only those may be left out of a checkpoint.

Each gets a checksum of all its bytes. Frozen experts are also tracked, so they are read again only after something has
asked to write to them.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch
import xxhash
from torch import Tensor, nn

from accelerate_kt import write_tracking
from accelerate_kt.digest import Parts, local_parts
from accelerate_kt.experts.contents import compact, unread
from accelerate_kt.experts.layer import Slot
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.experts.shards import local
from accelerate_kt.formats.matrices import Matrices
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.patching.names import marker
from accelerate_kt.ranks import Ranks

_RECORDS = "_kt_baselines"  # on a module, by parameter name, so that they outlast sharding, wrapping and copying
_CHUNK = 2**20  # values


@dataclasses.dataclass
class Baseline:
    """This rank's part of one weight, as `prepare` left it."""

    dtypes: list[torch.dtype]
    checksum: int | None
    digest_parts: Parts
    aliases: list[int] | None  # how many users each storage had. None if the weight is not to be tracked.
    stamps: list[Hashable | None] = dataclasses.field(default_factory=list)
    has_changed: bool = False

    @classmethod
    def of(cls, parameter: nn.Parameter, is_expert: bool) -> "Baseline":
        held, parts = _held(parameter), digest_parts(parameter)
        dtypes = [tensor.dtype for tensor in held]
        aliases = list(map(write_tracking.aliases, held)) if is_expert else None
        baseline = cls(dtypes, _checksum(held, dtypes), parts, aliases)
        baseline._track(parameter, held)
        return baseline

    def matches(self, parameter: nn.Parameter) -> bool:
        if not (self.has_changed or self.is_untouched(parameter)):
            held = _held(parameter)
            self.has_changed = _checksum(held, self.dtypes) != self.checksum
            if not self.has_changed:
                self._track(parameter, held)
        return not self.has_changed

    def is_untouched(self, parameter: nn.Parameter) -> bool:
        return bool(self.stamps) and all(self.stamps) and self.stamps == [*map(write_tracking.stamp, _held(parameter))]

    def _track(self, parameter: nn.Parameter, held: list[Tensor]) -> None:
        self.stamps = []
        if self.aliases is None or parameter.requires_grad:
            return
        if all(write_tracking.aliases(tensor) <= count for tensor, count in zip(held, self.aliases, strict=True)):
            self.stamps = [write_tracking.track(tensor) for tensor in held]


@contextmanager
def preparing(objects: Iterable[object]) -> Iterator[None]:
    """Around `prepare`, which may shard or quantise a weight without that counting as a change."""
    models = [model for model in objects if isinstance(model, nn.Module)]
    new = [model for model in models if not marker(model, "_is_accelerate_prepared", False)]
    # It may have been evaluated, or loaded from a checkpoint, before it is prepared to train.
    same = [pair for model in new for pair in _recorded(model) if pair[1].matches(pair[0].parameter)]
    yield
    for slot, baseline in same:
        if not baseline.is_untouched(slot.parameter):
            vars(slot.module)[_RECORDS].pop(slot.name, None)
    for model in models:
        record(model)


def record(model: nn.Module) -> None:
    """Give a baseline to each weight that a checkpoint could leave out, and that has none yet."""
    experts = _expert_slots(model)
    if experts:
        reshard(model)
    for slot in _slots(model) if experts and hasattr(model, "peft_config") else experts:
        records = vars(slot.module).setdefault(_RECORDS, {})
        if slot.name not in records and not (slot.parameter.is_meta or unread(slot.parameter)):
            records[slot.name] = Baseline.of(slot.parameter, slot in experts)


def digest_parts(parameter: nn.Parameter) -> Parts:
    """Quantised or downcast experts count as the weights from which they were made."""
    return content.digest_parts if (content := compact(parameter)) else local_parts(parameter)


def baselines(model: nn.Module) -> dict[nn.Parameter, Baseline]:
    return {slot.parameter: baseline for slot, baseline in _recorded(model)}


def frozen_experts(model: nn.Module) -> list[nn.Parameter]:
    return list(dict.fromkeys(slot.parameter for slot in _expert_slots(model) if not slot.parameter.requires_grad))


def unchanged(model: nn.Module, parameters: list[nn.Parameter], ranks: Ranks) -> list[nn.Parameter]:
    """Select those that no rank has trained, edited or merged an adapter into. Collective."""
    known = baselines(model)
    shares = ranks.share([parameter in known and known[parameter].matches(parameter) for parameter in parameters])
    return [parameter for parameter, *verdicts in zip(parameters, *shares, strict=True) if all(verdicts)]


def _expert_slots(model: nn.Module) -> dict[Slot, None]:
    slots = [slot for layer in hosted_layers(model) for slot in layer.slots() if not slot.is_adapter]
    return dict.fromkeys(Slot(slot.module, slot.name) for slot in slots)


def _slots(model: nn.Module) -> list[Slot]:
    return [Slot(module, name) for module in model.modules() for name, _ in module.named_parameters(recurse=False)]


def _recorded(model: nn.Module) -> list[tuple[Slot, Baseline]]:
    records = [(slot, vars(slot.module).get(_RECORDS, {}).get(slot.name)) for slot in _slots(model)]
    return [(slot, baseline) for slot, baseline in records if baseline is not None]


def _held(parameter: nn.Parameter) -> list[Tensor]:
    """The tensors in which this rank keeps it. Nothing is dequantised."""
    weights = content.matrices if (content := compact(parameter)) else local(parameter.detach())
    tensors = [weights.values, weights.scales] if isinstance(weights, Matrices) else [weights]
    return [tensor.detach() if type(tensor) is Tensor else tensor.as_subclass(Tensor) for tensor in tensors]


def _checksum(tensors: list[Tensor], dtypes: list[torch.dtype]) -> int | None:
    """Of the values in these types, so that an upcast is no change. None if the types cannot hold them."""
    if len(tensors) != len(dtypes):
        return None
    state = xxhash.xxh3_64()
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        for values in tensor.reshape(-1).split(_CHUNK) if tensor.numel() else ():
            copy = values.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
            if dtype != values.dtype and not torch.equal(copy.to(values.dtype), values.cpu()):
                return None
            state.update(copy.view(torch.uint8).numpy().data)
    return state.intdigest()
