"""Patches for Transformers' models, applied when a quantized one is sharded."""

import functools
import inspect
import sys
from typing import TYPE_CHECKING, Any

from accelerate_kt.bnb.find import uncounted_weights
from accelerate_kt.patches.instances import QUANTIZER_STATE_DICT
from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.patching.requirements import Feature

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MODULE = "transformers.modeling_utils"


def apply_patches() -> None:
    """Patch Transformers if its models are imported."""
    if _MODULE in sys.modules:
        _patch()


@functools.cache
def _patch() -> None:
    apply_module(__name__, aliases_in=_MODULE, feature=Feature.FOUR_BIT)


@around(
    f"{_MODULE}:PreTrainedModel",
    "save_pretrained",
    why="For a quantized model it drops the gathered `state_dict`, and writes this rank's shards.",
    until="It writes the state that it is given.",
)
def save_pretrained(original: Original, self: "PreTrainedModel", *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("state_dict")
    quantizer = getattr(self, "hf_quantizer", None)
    own_state_and_metadata = getattr(quantizer, "get_state_dict_and_metadata", None)
    if given is None or own_state_and_metadata is None:
        return original(self, *args, **kwargs)

    def state_and_metadata(*args: Any, **kwargs: Any) -> tuple[object, object]:
        state, metadata = own_state_and_metadata(*args, **kwargs)
        return dict(given) if state is None else state, metadata

    with QUANTIZER_STATE_DICT.during(quantizer, state_and_metadata):
        return original(self, *args, **kwargs)


@around(
    f"{_MODULE}:PreTrainedModel",
    "num_parameters",
    why="It knows a packed weight by its class, which FSDP2 replaces.",
    until="It asks the layer instead.",
)
def num_parameters(original: Original, self: "PreTrainedModel", *args: Any, **kwargs: Any) -> int:
    only_trainable = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("only_trainable")
    is_4bit = getattr(self, "is_loaded_in_4bit", False)
    return original(self, *args, **kwargs) + (uncounted_weights(self) if is_4bit and not only_trainable else 0)
