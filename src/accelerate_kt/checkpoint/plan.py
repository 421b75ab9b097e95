"""The plan of a checkpoint: which of a model's weights it leaves out, because the base model can give them back.

A plan is made once for each save, and passed to whatever writes. The manifest stores it with a digest of each weight
that is left out, so that loading can rebuild the plan and refuse another base model.
"""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from torch import nn

from accelerate_kt.checkpoint import base_model
from accelerate_kt.checkpoint.manifest import ModelEntry, SplitEntry
from accelerate_kt.checkpoint.state_dict import entries_of
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.moe import summary
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.trainable import named_splits
from accelerate_kt.utils.digest import Parts, digest_of
from accelerate_kt.utils.module_names import parameters_by_name


@dataclass(frozen=True)
class CheckpointPlan:
    """What a checkpoint holds of one model: its `state_dict`, without the weights in `left_out`."""

    model: nn.Module
    left_out: Mapping[str, nn.Parameter]  # a tied weight appears under each of its names

    def entries(self) -> dict[str, Any]:
        """Return the entries of the model's `state_dict` that the checkpoint holds."""
        return entries_of(self.model, without=self.left_out.values())

    def manifest_entry(self, ranks: Ranks) -> ModelEntry:
        """Describe the model and its left-out weights for the manifest. Collective."""
        model, experts, known = self.model, summary.describe(self.model), base_model.baselines(self.model)
        baselines = {name: known[parameter] for name, parameter in self.left_out.items()}
        on_gpu = [[] if layer.awaits_routing else layer.gpu_experts for layer in hosted_layers(model)]
        return ModelEntry(
            base=str(getattr(getattr(model, "config", None), "name_or_path", "")) or None,
            adapters={name: _to_json(config.to_dict()) for name, config in getattr(model, "peft_config", {}).items()},
            left_out=_digests({name: baseline.digest_parts for name, baseline in baselines.items()}, ranks),
            left_out_checksum=_combined_checksum(baselines.values(), ranks),
            expert_format=ranks.broadcast(experts.weight_format),
            stream_threshold=experts.stream_threshold,
            trainable_experts=[layer.chosen for layer in hosted_layers(model)],
            chosen_experts=_split_entries(model),
            gpu_experts=[[*itertools.chain(*each)] for each in zip(*ranks.all_gather(on_gpu), strict=True)],
        )


def _split_entries(model: nn.Module) -> dict[str, SplitEntry]:
    return {
        name: SplitEntry(experts=list(experts), num_experts=num_experts, in_columns=in_columns, frozen=frozen)
        for frozen, (name, (_, _, (experts, num_experts, in_columns))) in named_splits(model).items()
        if name is not None
    }


def without_frozen_experts(model: nn.Module, ranks: Ranks) -> CheckpointPlan:
    """Plan to leave out the frozen experts that have not changed since `prepare`. Collective."""
    return _without_unchanged(model, base_model.frozen_experts(model), ranks)


def without_frozen_base(model: nn.Module, in_adapter_files: Collection[str], ranks: Ranks) -> CheckpointPlan:
    """Plan to leave out a PEFT model's frozen base weights that have not changed since `prepare`. Collective.

    `in_adapter_files` names what PEFT has saved, which includes embeddings that were resized.
    """
    adapters = set(getattr(model, "peft_config", ()))
    names_of: dict[nn.Parameter, list[str]] = {}
    for name, parameter in _sharded_parameters(model).items():
        names_of.setdefault(parameter, []).append(name)
    frozen = [
        parameter
        for parameter, names in names_of.items()
        if not parameter.requires_grad
        and not all(".original_module." in name for name in names)  # a new head's original starts at random
        and not any(name in in_adapter_files or adapters.intersection(name.split(".")) for name in names)
    ]
    return _without_unchanged(model, frozen, ranks)


def _without_unchanged(model: nn.Module, candidates: list[nn.Parameter], ranks: Ranks) -> CheckpointPlan:
    unchanged = base_model.unchanged(model, candidates, ranks)
    return CheckpointPlan(model, {name: p for name, p in _sharded_parameters(model).items() if p in unchanged})


def from_manifest(model: nn.Module, entry: ModelEntry, folder: Path, ranks: Ranks) -> CheckpointPlan:
    """Rebuild the plan of the checkpoint in `folder`. Raises if the model lacks what that left out. Collective."""
    parameters, saved = _sharded_parameters(model), entry["left_out"]
    _require_same_choice(model, entry, folder)
    left_out = {name: parameters[name] for name in saved if name in parameters}
    digests = _digests({name: base_model.digest_parts(parameter) for name, parameter in left_out.items()}, ranks)
    if differing := [name for name in saved if digests.get(name) != saved[name]]:
        base = f" It was `{entry['base']}`." if entry["base"] else ""
        raise ValueError(
            f"{folder} belongs to another base model, so nothing was loaded. It leaves out {len(saved)} frozen "
            f"weights, and {len(differing)} of them are different or missing here, such as `{differing[0]}`. Load the "
            f"base model, and set it up, as when the checkpoint was saved.{base}"
        )
    # Digests can miss a small edit. It shows if `prepare` had exactly the checkpoint's bytes, and they changed since.
    known = base_model.baselines(model)
    if _combined_checksum([known[p] for p in left_out.values() if p in known], ranks) == entry.get("left_out_checksum"):
        unchanged = base_model.unchanged(model, list(left_out.values()), ranks)
        if changed := [name for name, parameter in left_out.items() if parameter not in unchanged]:
            raise ValueError(
                f"`{changed[0]}` has changed since `prepare`, and {folder} leaves it out, so nothing was loaded. Load "
                "the base model again, prepare it, and load the checkpoint before you change any frozen weight."
            )
    return CheckpointPlan(model, left_out)


def _require_same_choice(model: nn.Module, entry: ModelEntry, folder: Path) -> None:
    layers = hosted_layers(model)
    for layer, saved in zip(layers, entry.get("trainable_experts", [None] * len(layers)), strict=False):
        if saved != layer.chosen:
            then, now = ("(no choice)" if each is None else each for each in (saved, layer.chosen))
            raise ValueError(
                f"{folder} trained the experts {then} of `{layer.name}`, and this job trains {now}, so nothing was "
                "loaded. Set `kt_trainable_experts` as when it was saved, or `export` it and start from that model."
            )


def _sharded_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    reshard(model)
    return parameters_by_name(model)


def _digests(parts: Mapping[str, Parts], ranks: Ranks) -> dict[str, int]:
    shares = ranks.all_gather(parts)
    return {name: digest_of(share.get(name, {}) for share in shares) for name in parts}


def _combined_checksum(baselines: Collection[base_model.Baseline], ranks: Ranks) -> str:
    """Hash all ranks' checksums. Unlike a digest, this depends on the number of ranks and on the weights' format."""
    return xxhash.xxh3_64_hexdigest(str(ranks.all_gather([each.checksum for each in baselines])).encode())


def _to_json(value: object) -> Any:
    """Convert a PEFT configuration to JSON's types."""
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, set | list | tuple):
        return [_to_json(item) for item in (sorted(value) if isinstance(value, set) else value)]
    return value if isinstance(value, str | int | float | None) else str(value)
