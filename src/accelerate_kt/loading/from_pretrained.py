"""`accelerate_kt.from_pretrained`, and the settings under which a model is being loaded."""

import contextvars
import os
from typing import Any

from accelerate.state import AcceleratorState

from accelerate_kt.config import keys
from accelerate_kt.config.choice import plugin_in_force
from accelerate_kt.config.plugin import KTransformersPlugin, settings_of
from accelerate_kt.patching.patch import activate

_is_ours = contextvars.ContextVar("inside our `from_pretrained`, which works with KT off too", default=False)


def from_pretrained(pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    """Load as `AutoModelForCausalLM.from_pretrained` does, with the routed experts in host memory and on the engine.

    Experts are read one at a time, straight into `kt_expert_weight_format`, or else as the checkpoint has them. The
    settings are the launcher's, or those of an `Accelerator` that exists already. With several ranks, each reads its
    own experts during `prepare`. A multimodal model that this class lacks is loaded by `AutoModelForImageTextToText`.
    """
    # Not at the top, since `import accelerate` loads this module and must stay light.
    import transformers.modeling_utils  # noqa: F401

    from accelerate_kt.moe.attach import attach
    from accelerate_kt.moe.materialize import materialize
    from accelerate_kt.moe.registry import hosted_layers

    activate("transformers.configuration")
    activate("transformers.loading")
    token = _is_ours.set(True)
    try:
        settings = settings_in_force() or {}
        loaded = _load(pretrained_model_name_or_path, *args, **kwargs)
    finally:
        _is_ours.reset(token)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    attach(model, settings)
    for layer in hosted_layers(model):
        layer.keeps_checkpoint_format = True
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        materialize(model, may_train=False)
    return loaded


def _load(*args: Any, **kwargs: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    try:
        return AutoModelForCausalLM.from_pretrained(*args, **kwargs)
    except ValueError as error:
        if not str(error).startswith("Unrecognized configuration class"):
            raise
    return AutoModelForImageTextToText.from_pretrained(*args, **kwargs)


def settings_in_force() -> keys.Settings | None:
    """Return the KT settings that apply to a model loaded now, or None if it is to load as it would without KT."""
    state = AcceleratorState._shared_state
    plugin = state["kt_config"] if "kt_config" in state else plugin_in_force()
    return settings_of(plugin or KTransformersPlugin()) if plugin or _is_ours.get() else None
