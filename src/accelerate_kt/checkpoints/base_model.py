"""The frozen weights that a checkpoint leaves out. It keeps a digest of each, so that another base model is refused."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor, nn

from accelerate_kt.checkpoints import baseline
from accelerate_kt.digest import Parts, digest_of
from accelerate_kt.experts import summary
from accelerate_kt.experts.registry import hosted_layers
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.log import announce
from accelerate_kt.names import parameters_by_name
from accelerate_kt.ranks import Ranks


def unchanged_frozen_experts(model: nn.Module, ranks: Ranks) -> list[nn.Parameter]:
    """Select what `save_state` leaves out. Collective."""
    return baseline.unchanged(model, baseline.frozen_experts(model), ranks)


def describe(model: nn.Module, left_out: Collection[Tensor], ranks: Ranks) -> dict[str, Any]:
    """Make the manifest's entry for a model. What is `left_out` must be `baseline.unchanged`. Collective."""
    left_out = set(left_out)
    named = {name: parameter for name, parameter in _parameters(model).items() if parameter in left_out}
    adapters = {name: _plain(config.to_dict()) for name, config in getattr(model, "peft_config", {}).items()}
    base = str(getattr(getattr(model, "config", None), "name_or_path", "")) or None
    experts = summary.describe(model)
    computed = {"expert_format": ranks.from_rank_0(experts.weight_format), "stream_threshold": experts.stream_threshold}
    known = baseline.baselines(model)
    digests = _digests({name: known[parameter].digest_parts for name, parameter in named.items()}, ranks)
    checksum = _checksum([known[parameter] for parameter in named.values()], ranks)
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
    digests = _digests({name: baseline.digest_parts(parameters[name]) for name in saved if name in parameters}, ranks)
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
    known = baseline.baselines(model)
    if _checksum([known[p] for p in left_out.values() if p in known], ranks) != described.get("left_out_checksum"):
        return
    same = set(baseline.unchanged(model, list(left_out.values()), ranks))
    if changed := [name for name, parameter in left_out.items() if parameter not in same]:
        raise ValueError(
            f"`{changed[0]}` has changed since `prepare`, and {folder} leaves it out, so nothing was loaded. Load the "
            "base model again, prepare it, and load the checkpoint before you change any frozen weight."
        )


def _checksum(baselines: list[baseline.Baseline], ranks: Ranks) -> str:
    """Of all their bytes, so it depends on the number of ranks and on how the weights are held."""
    return xxhash.xxh3_64_hexdigest(str(ranks.share([each.checksum for each in baselines])).encode())


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    reshard(model)
    return parameters_by_name(model)


def _digests(parts: Mapping[str, Parts], ranks: Ranks) -> dict[str, int]:
    shares = ranks.share(parts)
    return {name: digest_of(share.get(name, {}) for share in shares) for name in parts}


def _plain(value: Any) -> Any:
    """A PEFT configuration, in JSON's types."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | list | tuple):
        return [_plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    return value if isinstance(value, str | int | float | None) else str(value)
