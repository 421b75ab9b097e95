"""Methods that sharding replaces on single models and optimizers."""

from accelerate_kt.patching.patch import InstancePatch

MODEL_ZERO_GRAD = InstancePatch(
    "A model that is sharded with KT on",
    "zero_grad",
    why="After a forward pass `parameters()` gives some gathered copies, and the real gradients would pile up.",
)
ADD_ADAPTER = InstancePatch(
    "A sharded `PeftModel` with host experts",
    "add_adapter",
    why="TRL copies the trained adapter into a new one, which must be sharded in the same way.",
)
SET_GRADIENT_SYNC = InstancePatch(
    "A sharded model with replicated parameters",
    "set_requires_gradient_sync",
    why="`no_sync` must also hold back the all-reduce of their gradients.",
)
AUTOCAST_FORWARD = InstancePatch(
    "A sharded model with replicated parameters, or one that Transformers sharded",
    "forward",
    why="FSDP2's mixed precision does not cast these parameters, so the model runs under autocast.",
)
GET_INPUT_EMBEDDINGS, GET_OUTPUT_EMBEDDINGS = (
    InstancePatch(
        "A model with tied embeddings, while it is sharded",
        name,
        why="Upstream misses a tie under `modules_to_save`, and would put embedding and head in different units.",
        until="Upstream compares the parameters of the two modules.",
    )
    for name in ("get_input_embeddings", "get_output_embeddings")
)
CHECKPOINT_FN = InstancePatch(
    "An activation checkpointing wrapper",
    "checkpoint_fn",
    why="Upstream recomputes with other dropout masks than the forward pass had, so the gradients would be wrong.",
    until="Upstream passes `preserve_rng_state=True`.",
)
OPTIMIZER_ZERO_GRAD = InstancePatch(
    "An optimizer under FSDP2",
    "zero_grad",
    why="torch zeroes all gradients with one foreach kernel, which cannot mix meshes.",
    until="torch groups tensors by mesh.",
)
UNSCALE_GRADS = InstancePatch(
    "The `GradScaler` under FSDP2",
    "_unscale_grads_",
    why="Its foreach kernel cannot mix meshes.",
    until="torch groups tensors by mesh.",
)
DTENSOR_OP_HANDLERS = InstancePatch(
    "DTensor's dispatcher, with KT on",
    "_custom_op_handlers",
    why="torch's error for a product of a plain tensor and a sharded weight names neither the cause nor the remedy.",
)
