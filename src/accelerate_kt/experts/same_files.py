"""Finding the expert weights that each rank may read from its own files, because those hold rank 0's values."""

import torch
import xxhash

from accelerate_kt.experts.contents import Unread, unread
from accelerate_kt.experts.layer import ExpertLayer, Slot
from accelerate_kt.experts.ranks import HostRanks
from accelerate_kt.log import announce


def readable_by_each(layers: list[ExpertLayer], ranks: HostRanks) -> set[Slot]:
    """Select the weights that are unread on every rank, and the same there. Collective.

    Ranks that opened rank 0's very files read nothing for this. One with a copy checksums all bytes of its own experts,
    and rank 0 does so for the same experts.
    """
    found = [(layer, slot, unread(slot.parameter)) for layer in layers for slot in layer.slots()]
    files = ranks.share([content and (content.files, content.earlier_types) for _, _, content in found])
    readable = set()
    sums: dict[tuple[int, int], int] = {}  # by the weight's number in `found`, and the rank that has a copy
    with ranks.failing_together():
        for index, ((layer, slot, content), *theirs) in enumerate(zip(found, *files, strict=True)):
            if content is None or None in theirs:
                continue
            readable.add(slot)
            for rank, part in enumerate(ranks.parts(layer.num_experts)):
                if theirs[rank] != theirs[0] and ranks.rank in (0, rank):
                    sums[index, rank] = checksum(content, part if slot.expert is None else range(slot.expert in part))
    first, *others = ranks.share(sums)
    differing = sorted(key for theirs in others for key, value in theirs.items() if value != first[key])
    if differing:
        (layer, slot, _), rank = found[differing[0][0]], differing[0][1]
        announce(
            f"Rank {rank}'s copy of the model differs from rank 0's, first in `{slot.name}` of `{layer.name}`. All get "
            "rank 0's weights, which takes more memory. Copy the model again."
        )
    return readable - {found[index][1] for index, _ in differing}


def checksum(content: Unread, experts: range) -> int:
    """Hash every stored byte of these experts, one at a time, and leave the weight unread."""
    state = xxhash.xxh3_64(repr((content.source.dtype, content.earlier_types)).encode())
    for expert in experts:
        packed = content.source.packed(expert) if content.source.format else None
        for tensor in [content.source.read(expert)] if packed is None else [packed.values, packed.scales]:
            state.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return state.intdigest()
