"""Makes a model whose dense part FSDP2 has offloaded name the device on which it computes."""

import functools

from accelerate_kt.patching.patch import apply_module, rebuild
from accelerate_kt.utils.record import record_of


@functools.cache
def apply_patches() -> None:
    """Patch Transformers' models, once one of them is offloaded."""
    apply_module(__name__, aliases_in="transformers.modeling_utils", feature="`kt_offload_dense`")


device = rebuild(
    "transformers.modeling_utils:ModuleUtilsMixin",
    "device",
    lambda stock: property(lambda model: record_of(model).get("compute_device") or stock.fget(model)),
    why="It names the first parameter's device, so `generate` and scripts would send their inputs to the host.",
    until="Transformers knows of FSDP2's offload.",
)
