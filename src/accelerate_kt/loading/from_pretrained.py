"""The public way to load."""

import os
from typing import Any

from accelerate_kt.patches.transformers.loading import asked_for, settings_in_force
from accelerate_kt.patching.patch import activate


def from_pretrained(pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained`, with the routed experts kept in host memory and run by the engine.

    Experts are read one at a time, straight into `kt_expert_weight_format`, or else as the checkpoint has them. The
    settings are the launcher's, or those of an `Accelerator` that exists already. With several ranks, each reads its
    own experts during `prepare`.
    """
    import transformers.modeling_utils

    from accelerate_kt.moe.attach import attach
    from accelerate_kt.moe.materialize import materialize
    from accelerate_kt.moe.registry import hosted_layers

    activate("transformers.loading")
    token = asked_for.set(True)
    try:
        settings = settings_in_force() or {}
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
    finally:
        asked_for.reset(token)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    attach(model, settings)
    for layer in hosted_layers(model):
        layer.keeps_published = True
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        materialize(model, may_train=False)
    return loaded
