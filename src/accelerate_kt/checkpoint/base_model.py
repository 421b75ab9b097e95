"""Which weights are still exactly as `prepare` left them. Only those may be left out of a checkpoint.

Each gets a checksum of all its bytes. Frozen experts are also tracked, so they are read again only after something has
asked to write to them.

The frozen weights that a checkpoint leaves out. It keeps a digest of each, so that another base model is refused.
"""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.moe import summary
from accelerate_kt.moe.layers.base import Slot
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights.storage import compact_storage, on_disk_storage
from accelerate_kt.patching.checks import marker
from accelerate_kt.quantization.base import QuantizedTensor
from accelerate_kt.utils import write_tracking
from accelerate_kt.utils.digest import Parts, digest_of, local_parts
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.module_names import parameters_by_name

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
    """Around `prepare`, which may shard or quantize a weight without that counting as a change."""
    models = [model for model in objects if isinstance(model, nn.Module)]
    new = [model for model in models if not marker(model, "_is_accelerate_prepared", False)]
    # It may have been evaluated, or loaded from a checkpoint, before it is prepared to train.
    same = [pair for model in new for pair in _recorded(model) if pair[1].matches(pair[0].parameter)]
    yield
    for slot, baseline in same:
        if not baseline.is_untouched(slot.parameter):
            vars(slot.module)[_RECORDS].pop(slot.name, None)
    for model in models:
        record_baselines(model)


def record_baselines(model: nn.Module) -> None:
    """Give a baseline to each weight that a checkpoint could leave out, and that has none yet."""
    experts = _expert_slots(model)
    if experts:
        reshard(model)
    for slot in _slots(model) if experts and hasattr(model, "peft_config") else experts:
        records = vars(slot.module).setdefault(_RECORDS, {})
        if slot.name not in records and not (slot.parameter.is_meta or on_disk_storage(slot.parameter)):
            records[slot.name] = Baseline.of(slot.parameter, slot in experts)


def digest_parts(parameter: nn.Parameter) -> Parts:
    """Quantized or downcast experts count as the weights from which they were made."""
    return content.digest_parts if (content := compact_storage(parameter)) else local_parts(parameter)


def baselines(model: nn.Module) -> dict[nn.Parameter, Baseline]:
    return {slot.parameter: baseline for slot, baseline in _recorded(model)}


def frozen_experts(model: nn.Module) -> list[nn.Parameter]:
    return list(dict.fromkeys(slot.parameter for slot in _expert_slots(model) if not slot.parameter.requires_grad))


def unchanged(model: nn.Module, parameters: list[nn.Parameter], ranks: Ranks) -> list[nn.Parameter]:
    """Select those that no rank has trained, edited or merged an adapter into. Collective."""
    known = baselines(model)
    shares = ranks.all_gather([parameter in known and known[parameter].matches(parameter) for parameter in parameters])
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
    """The tensors in which this rank keeps it. Nothing is dequantized."""
    weights = content.matrices if (content := compact_storage(parameter)) else local(parameter.detach())
    tensors = [weights.values, weights.scales] if isinstance(weights, QuantizedTensor) else [weights]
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


def unchanged_frozen_experts(model: nn.Module, ranks: Ranks) -> list[nn.Parameter]:
    """Select what `save_state` leaves out. Collective."""
    return unchanged(model, frozen_experts(model), ranks)


def describe(model: nn.Module, left_out: Collection[Tensor], ranks: Ranks) -> dict[str, Any]:
    """Make the manifest's entry for a model. What is `left_out` must be `baseline.unchanged`. Collective."""
    left_out = set(left_out)
    named = {name: parameter for name, parameter in _parameters(model).items() if parameter in left_out}
    adapters = {name: _plain(config.to_dict()) for name, config in getattr(model, "peft_config", {}).items()}
    base = str(getattr(getattr(model, "config", None), "name_or_path", "")) or None
    experts = summary.describe(model)
    computed = {"expert_format": ranks.broadcast(experts.weight_format), "stream_threshold": experts.stream_threshold}
    known = baselines(model)
    digests = _digests({name: known[parameter].digest_parts for name, parameter in named.items()}, ranks)
    checksum = _combined_checksum([known[parameter] for parameter in named.values()], ranks)
    return {"base": base, "adapters": adapters, "left_out": digests, "left_out_checksum": checksum, **computed}


def compute_as_before(model: nn.Module, described: Mapping[str, Any], folder: Path) -> None:
    """A threshold that was measured gives way to the checkpoint's. Another format is the user's choice."""
    for layer in hosted_layers(model):
        if layer.streamer and layer.streamer.is_measured and described.get("stream_threshold"):
            layer.streamer.threshold = described["stream_threshold"]
    before, now = described.get("expert_format"), summary.describe(model).weight_format
    if described["left_out"] and before and before != now:
        announce(f"{folder} trained on experts stored as {before}, and these are {now}, so the loss may jump.")


def require_same_base(model: nn.Module, described: Mapping[str, Any], folder: Path, ranks: Ranks) -> list[Tensor]:
    """Return the parameters that the checkpoint left out. Collective."""
    parameters, saved = _parameters(model), described["left_out"]
    digests = _digests({name: digest_parts(parameters[name]) for name in saved if name in parameters}, ranks)
    if differing := [name for name in saved if digests.get(name) != saved[name]]:
        base = f" It was `{described['base']}`." if described["base"] else ""
        raise ValueError(
            f"{folder} belongs to another base model, so nothing was loaded. It leaves out {len(saved)} frozen "
            f"weights, and {len(differing)} of them are different or missing here, such as `{differing[0]}`. Load the "
            f"base model, and set it up, as when the checkpoint was saved.{base}"
        )
    _require_no_later_edit(model, {name: parameters[name] for name in saved}, described, folder, ranks)
    return [parameters[name] for name in saved]


def _require_no_later_edit(
    model: nn.Module, left_out: Mapping[str, nn.Parameter], described: Mapping[str, Any], folder: Path, ranks: Ranks
) -> None:
    """Refuse if `prepare` had exactly the checkpoint's weights, and they have changed since. Digests can miss that."""
    known = baselines(model)
    if _combined_checksum([known[p] for p in left_out.values() if p in known], ranks) != described.get(
        "left_out_checksum"
    ):
        return
    same = set(unchanged(model, list(left_out.values()), ranks))
    if changed := [name for name, parameter in left_out.items() if parameter not in same]:
        raise ValueError(
            f"`{changed[0]}` has changed since `prepare`, and {folder} leaves it out, so nothing was loaded. Load the "
            "base model again, prepare it, and load the checkpoint before you change any frozen weight."
        )


def _combined_checksum(baselines: list[Baseline], ranks: Ranks) -> str:
    """Of all their bytes, so it depends on the number of ranks and on how the weights are held."""
    return xxhash.xxh3_64_hexdigest(str(ranks.all_gather([each.checksum for each in baselines])).encode())


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    reshard(model)
    return parameters_by_name(model)


def _digests(parts: Mapping[str, Parts], ranks: Ranks) -> dict[str, int]:
    shares = ranks.all_gather(parts)
    return {name: digest_of(share.get(name, {}) for share in shares) for name in parts}


def _plain(value: Any) -> Any:
    """A PEFT configuration, in JSON's types."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | list | tuple):
        return [_plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    return value if isinstance(value, str | int | float | None) else str(value)
