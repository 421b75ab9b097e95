"""Patches that make bitsandbytes' repacking for CPU inference reversible.

On a CPU with AVX-512 BF16, the first forward pass in evaluation mode repacks a 4-bit weight in place and rounds its
scales. No gradient passes through the layer from then on, and FSDP2 and ZeRO-3 would gather the old layout beside the
new scales. That pass may come before `prepare`, which undoes it.
"""

import functools
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from accelerate_kt.patches.instances import FOUR_BIT_PARAMETER
from accelerate_kt.patching.patch import Original, activate, apply_module, around
from accelerate_kt.utils.record import record_of, update_record

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

_MODULE = "bitsandbytes.nn.modules"
_REPACK, _UNDO = "_convert_weight_packed_for_cpu", "_convert_weight_packed_for_cpu_inverse"
_UNTIL = "bitsandbytes undoes its repacking exactly."


@functools.cache
def apply_patches() -> None:
    """Patch bitsandbytes now if it is imported, or else when it makes a layer. Importing it would take seconds."""
    if _MODULE in sys.modules:
        _patch()
    FOUR_BIT_PARAMETER.install(_on_parameter)


def _on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if type(parameter).__module__ == _MODULE:
        _patch()
        activate("peft")


@functools.cache
def _patch() -> None:
    # This runs in any process that makes a 4-bit layer. Only training needs it, and `prepare` refuses that without it.
    with suppress(ImportError):
        apply_module(__name__, aliases_in=_MODULE)


@around(_MODULE, _REPACK, why="It discards the exact scales.", until=_UNTIL, since="0.49")
def repack(
    original: Original, weight: Tensor, state: "QuantState", *args: Any, **kwargs: Any
) -> tuple[Tensor, "QuantState"]:
    before = dict(vars(state))
    weight, state = original(weight, state, *args, **kwargs)
    update_record(state, before_repacking=before)
    return weight, state


@around(_MODULE, _UNDO, why="It leaves the scales rounded, and transposed.", until=_UNTIL, since="0.49")
def undo(
    original: Original, weight: Tensor, state: "QuantState", *args: Any, **kwargs: Any
) -> tuple[Tensor, "QuantState"]:
    weight, state = original(weight, state, *args, **kwargs)
    if before := record_of(state).get("before_repacking"):
        state.__dict__ = before
        state.to(weight.device)
    return weight, state
