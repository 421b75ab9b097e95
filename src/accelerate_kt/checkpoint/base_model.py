"""Tracking which weights are still the base model's, exactly as `prepare` left them.

Only those may be left out of a checkpoint. Each gets a checksum of all its bytes. Writes to frozen experts are also
tracked, so a save reads them again only if something has asked to write to them.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch
import xxhash
from torch import Tensor, nn

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights.storage import compact_storage, on_disk_storage
from accelerate_kt.patching.checks import marker
from accelerate_kt.quantization.base import QuantizedTensor
from accelerate_kt.utils import write_tracking
from accelerate_kt.utils.digest import Parts, local_parts
from accelerate_kt.utils.record import record_of, update_record

_CHECKSUM_CHUNK = 2**20  # values


@dataclasses.dataclass
class Baseline:
    """The fingerprint of this rank's part of one weight, as `prepare` left it."""

    dtypes: list[torch.dtype]
    checksum: int | None
    digest_parts: Parts
    aliases: list[int] | None  # how many users each storage had. None if the weight is not to be tracked.
    stamps: list[Hashable | None] = dataclasses.field(default_factory=list)
    has_changed: bool = False

    @classmethod
    def of(cls, parameter: nn.Parameter, is_expert: bool) -> "Baseline":
        """Take the fingerprint of a parameter as it is now."""
        held, parts = _held(parameter), digest_parts(parameter)
        dtypes = [tensor.dtype for tensor in held]
        aliases = list(map(write_tracking.aliases, held)) if is_expert else None
        baseline = cls(dtypes, _checksum(held, dtypes), parts, aliases)
        baseline._track(parameter, held)
        return baseline

    def matches(self, parameter: nn.Parameter) -> bool:
        """Return whether the parameter still has these values. It is read only if it may have been written to."""
        if not (self.has_changed or self.is_untouched(parameter)):
            held = _held(parameter)
            self.has_changed = _checksum(held, self.dtypes) != self.checksum
            if not self.has_changed:
                self._track(parameter, held)
        return not self.has_changed

    def is_untouched(self, parameter: nn.Parameter) -> bool:
        """Return whether write tracking proves that nothing has written to the parameter."""
        return bool(self.stamps) and all(self.stamps) and self.stamps == [*map(write_tracking.stamp, _held(parameter))]

    def _track(self, parameter: nn.Parameter, held: list[Tensor]) -> None:
        self.stamps = []
        if self.aliases is None or parameter.requires_grad:
            return
        if all(write_tracking.aliases(tensor) <= count for tensor, count in zip(held, self.aliases, strict=True)):
            self.stamps = [write_tracking.track(tensor) for tensor in held]


@contextmanager
def preparing(objects: Iterable[object]) -> Iterator[None]:
    """Record baselines after the block, which runs `prepare`. Its sharding and quantizing do not count as changes."""
    models = [model for model in objects if isinstance(model, nn.Module)]
    new = [model for model in models if not marker(model, "_is_accelerate_prepared", False)]
    # A model that was evaluated, or loaded from a checkpoint, has baselines before it is prepared to train.
    same = [(slot, old) for model in new for slot, old in _recorded(model) if old.matches(slot.parameter)]
    yield
    for slot, baseline in same:
        if not baseline.is_untouched(slot.parameter):
            record_of(slot.module)["baselines"].pop(slot.name, None)
    for model in models:
        record_baselines(model)


def record_baselines(model: nn.Module) -> None:
    """Give a baseline to each weight that a checkpoint could leave out, and that has none yet."""
    experts = _expert_slots(model)
    if experts:
        reshard(model)
    for slot in _slots(model) if experts and hasattr(model, "peft_config") else experts:
        # Kept on the module and by name, so that they outlast sharding, wrapping and copying.
        known = record_of(slot.module).get("baselines", {})
        if slot.name not in known and not (slot.parameter.is_meta or on_disk_storage(slot.parameter)):
            update_record(slot.module, baselines=known | {slot.name: Baseline.of(slot.parameter, slot in experts)})


def digest_parts(parameter: nn.Parameter) -> Parts:
    """Return this rank's part of a weight's digest. A quantized or downcast expert has that of its original."""
    return storage.digest_parts if (storage := compact_storage(parameter)) else local_parts(parameter)


def baselines(model: nn.Module) -> dict[nn.Parameter, Baseline]:
    """Return the baseline of each parameter that has one."""
    return {slot.parameter: baseline for slot, baseline in _recorded(model)}


def frozen_experts(model: nn.Module) -> list[nn.Parameter]:
    """Return the host experts' own weights that do not train."""
    return list(dict.fromkeys(slot.parameter for slot in _expert_slots(model) if not slot.parameter.requires_grad))


def unchanged(model: nn.Module, parameters: list[nn.Parameter], ranks: Ranks) -> set[nn.Parameter]:
    """Select the parameters that no rank has trained, edited or merged an adapter into. Collective."""
    known = baselines(model)
    shares = ranks.all_gather([parameter in known and known[parameter].matches(parameter) for parameter in parameters])
    return {parameter for parameter, *matches in zip(parameters, *shares, strict=True) if all(matches)}


def _expert_slots(model: nn.Module) -> dict[Slot, None]:
    slots = [slot for layer in hosted_layers(model) for slot in layer.slots() if not slot.is_adapter]
    return dict.fromkeys(Slot(slot.module, slot.name) for slot in slots)


def _slots(model: nn.Module) -> list[Slot]:
    return [Slot(module, name) for module in model.modules() for name, _ in module.named_parameters(recurse=False)]


def _recorded(model: nn.Module) -> list[tuple[Slot, Baseline]]:
    records = [(slot, record_of(slot.module).get("baselines", {}).get(slot.name)) for slot in _slots(model)]
    return [(slot, baseline) for slot, baseline in records if baseline is not None]


def _held(parameter: nn.Parameter) -> list[Tensor]:
    """Return the tensors in which this rank stores a parameter, without dequantizing it."""
    weights = storage.matrices if (storage := compact_storage(parameter)) else local(parameter.detach())
    tensors = [weights.values, weights.scales] if isinstance(weights, QuantizedTensor) else [weights]
    return [tensor.detach() if type(tensor) is Tensor else tensor.as_subclass(Tensor) for tensor in tensors]


def _checksum(tensors: list[Tensor], dtypes: list[torch.dtype]) -> int | None:
    """Hash the values as `dtypes`, so that an upcast is no change. Returns None if those cannot hold them."""
    if len(tensors) != len(dtypes):
        return None
    state = xxhash.xxh3_64()
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        for values in tensor.reshape(-1).split(_CHECKSUM_CHUNK) if tensor.numel() else ():
            copy = values.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
            if dtype != values.dtype and not torch.equal(copy.to(values.dtype), values.cpu()):
                return None
            state.update(copy.view(torch.uint8).numpy().data)
    return state.intdigest()
