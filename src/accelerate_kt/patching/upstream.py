"""Tells which release of Accelerate is imported, and which faults of older releases it has."""

from typing import TYPE_CHECKING

from _accelerate_kt_hook import release

if TYPE_CHECKING:
    from accelerate import FullyShardedDataParallelPlugin

__all__ = ["loses_adapter_shards", "parts_tied_embeddings", "release"]


def parts_tied_embeddings() -> bool:
    """Whether upstream puts tied embeddings into two FSDP2 units, as 1.14 does."""
    return release() < (1, 15)


def loses_adapter_shards(fsdp_plugin: "FullyShardedDataParallelPlugin") -> bool:
    """Whether `adapter_only` would store rank 0's shard of an adapter as if it were the whole, as 1.14 does."""
    return release() < (1, 15) and fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT"
