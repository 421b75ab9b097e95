"""Faults of older upstream releases under FSDP2."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from accelerate_kt.patching.upstream import release


def older_release_fixes(model: nn.Module) -> AbstractContextManager[None]:
    return _tied_embeddings_in_root(model) if release() < (1, 15) else nullcontext()


def loses_adapter_shards(fsdp_plugin: Any) -> bool:
    """Whether `adapter_only` would store rank 0's shard of an adapter as if it were the whole, as 1.14 does."""
    return release() < (1, 15) and fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT"


@contextmanager
def _tied_embeddings_in_root(model: nn.Module) -> Iterator[None]:
    """1.14 shards a tied embedding apart from its head, which torch refuses. Unseen, both stay with the root."""
    getters = ("get_input_embeddings", "get_output_embeddings")
    embedding, head = (getattr(getattr(model, getter, lambda: None)(), "weight", None) for getter in getters)
    hidden = getters if head is not None and head is embedding else ()
    vars(model).update(dict.fromkeys(hidden, lambda: None))
    try:
        yield
    finally:
        for getter in hidden:
            del vars(model)[getter]
