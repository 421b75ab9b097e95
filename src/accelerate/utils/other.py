from accelerate.utils import other
from torch import nn

from accelerate_kt.distributed import unwrap
from accelerate_kt.patching.patch import Original, around


@around(
    other,
    "extract_model_from_parallel",
    why="Unwrapping rewires the live model, and with `recursive` takes any attribute named `module` for a wrapper.",
    until="Upstream leaves the live model alone and removes only wrappers.",
)
def extract_model_from_parallel(
    original: Original,
    model: nn.Module,
    keep_fp32_wrapper: bool = True,
    keep_torch_compile: bool = True,
    recursive: bool = False,
) -> nn.Module:
    if recursive:
        return unwrap.unwrap_everywhere(model, keep_fp32_wrapper, keep_torch_compile)
    return unwrap.unwrap_top(original, model, keep_fp32_wrapper, keep_torch_compile)
