"""The frozen weights that a checkpoint leaves out. It keeps a digest of each, so that another base model is refused."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accelerate_kt.digest import digest_of, local_parts
from accelerate_kt.experts import summary
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.log import announce
from accelerate_kt.names import parameters_by_name
from accelerate_kt.ranks import Ranks


def unchanged_frozen_experts(model: nn.Module, ranks: Ranks) -> list[Tensor]:
    """Not those that were trained before they were frozen, or that have an adapter merged in. Collective."""
    first = {slot: digest for layer in hosted_layers(model) for slot, digest in layer.first_digests.items()}
    frozen = [slot for slot in first if not slot.parameter.requires_grad]
    unchanged = map(all, zip(*ranks.share([local_parts(s.parameter) == first[s] for s in frozen]), strict=True))
    return [slot.parameter for slot, is_unchanged in zip(frozen, unchanged, strict=True) if is_unchanged]


def describe(model: nn.Module, left_out: Collection[Tensor], ranks: Ranks) -> dict[str, Any]:
    """The manifest's entry for a model. Collective."""
    left_out = set(left_out)
    named = {name: parameter for name, parameter in _parameters(model).items() if parameter in left_out}
    adapters = {name: _plain(config.to_dict()) for name, config in getattr(model, "peft_config", {}).items()}
    base = str(getattr(getattr(model, "config", None), "name_or_path", "")) or None
    experts = summary.describe(model)
    computed = {"expert_format": ranks.from_rank_0(experts.weight_format), "stream_threshold": experts.stream_threshold}
    return {"base": base, "adapters": adapters, "left_out": _digests(named, ranks), **computed}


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
    digests = _digests({name: parameters[name] for name in saved if name in parameters}, ranks)
    if differing := [name for name in saved if digests.get(name) != saved[name]]:
        base = f" It was `{described['base']}`." if described["base"] else ""
        raise ValueError(
            f"{folder} belongs to another base model, so nothing was loaded. It leaves out {len(saved)} frozen "
            f"weights, and {len(differing)} of them are different or missing here, such as `{differing[0]}`. Load the "
            f"base model, and set it up, as when the checkpoint was saved.{base}"
        )
    return [parameters[name] for name in saved]


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    reshard(model)
    return parameters_by_name(model)


def _digests(tensors: Mapping[Any, Tensor], ranks: Ranks) -> dict[Any, int]:
    shares = ranks.share({key: local_parts(tensor) for key, tensor in tensors.items()})
    return {key: digest_of(share.get(key, {}) for share in shares) for key in tensors}


def _plain(value: Any) -> Any:
    """A PEFT configuration, in JSON's types."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | list | tuple):
        return [_plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    return value if isinstance(value, str | int | float | None) else str(value)
