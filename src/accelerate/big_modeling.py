from accelerate import big_modeling
from torch import nn

from accelerate_kt.context_parallel.models import require_splittable
from accelerate_kt.patching.patch import Original, around


@around(
    big_modeling,
    "_attach_context_parallel_hooks",
    why="Upstream's hooks drop every attention mask, even outside the context, and 1.14 accepts any model.",
    until="Upstream keeps or refuses masks.",
)
def attach_context_parallel_hooks(original: Original, model: nn.Module) -> None:
    require_splittable(model)
