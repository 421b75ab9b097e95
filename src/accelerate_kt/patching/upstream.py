"""Which upstream release is imported, for fixes that only some releases need.

Faults of older upstream releases under FSDP2.
"""

from typing import Any

from _accelerate_kt_hook import release

__all__ = ["release"]


def parts_tied_embeddings() -> bool:
    return release() < (1, 15)


def loses_adapter_shards(fsdp_plugin: Any) -> bool:
    """Whether `adapter_only` would store rank 0's shard of an adapter as if it were the whole, as 1.14 does."""
    return release() < (1, 15) and fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT"
