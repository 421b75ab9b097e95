"""Methods that the expert engine replaces on single modules."""

from accelerate_kt.patching.patch import InstancePatch

GROUPED_FORWARD = InstancePatch(
    "A module of grouped experts",
    "forward",
    why="Runs the experts on the engine. Transformers' registry of implementations would not reach hand-written "
    "models, and it is set on a configuration that other models may share.",
)
GROUPED_CALL = InstancePatch(
    "A module of grouped experts",
    "_call_impl",
    why="Notices a `forward` that another library sets later. A pre-hook would run after torch has looked it up.",
)
EXPERT_FORWARD = InstancePatch(
    "An expert in a `ModuleList`", "forward", why="Takes the tokens to the rank and the device that run this expert."
)
EXPERT_LINEAR_FORWARD = InstancePatch(
    "An `nn.Linear` inside such an expert", "forward", why="Multiplies by the weight as it is stored, on the engine."
)
HOST_APPLY = InstancePatch(
    "A module with host parameters", "_apply", why="`.to()` and `.cuda()` may change their dtype, but not their device."
)
ACTIVATE_LORA = InstancePatch(
    "PEFT's `ParamWrapper` around grouped experts",
    "_activate_lora",
    why="Hands the two thin factors to the engine. PEFT would build a full-size weight in every forward pass.",
)
LORA_DELTA = InstancePatch(
    "PEFT's `ParamWrapper` around grouped experts",
    "get_delta_weight",
    why="PEFT's own fails on shards of the factors that do not end at an expert's edge.",
)
LORA_MERGE = InstancePatch(
    "A LoRA layer on experts",
    "merge",
    why="Upcasts or dequantizes the weight first, or most of the update would be rounded away.",
)
