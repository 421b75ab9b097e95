"""Declares the methods that are replaced on single objects or inside a `with` block, and the process-wide hooks.

The layers below supply the code, and install it.
"""

import functools

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accelerate_kt.patching.patch import GlobalHook, InstancePatch

# Expert layers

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
LLAMA4_FORWARD = InstancePatch(
    "Llama 4's MoE block",
    "forward",
    why="Its own copies every token to every expert, and passes no routing indices.",
    until="Transformers gives Llama 4 the experts interface of its other models.",
)
EXPERT_FORWARD = InstancePatch(
    "An expert in a `ModuleList`", "forward", why="Takes the tokens to the rank and the device that run this expert."
)
EXPERT_LINEAR_FORWARD = InstancePatch(
    "An `nn.Linear` inside such an expert", "forward", why="Multiplies by the weight as it is stored, on the engine."
)
SHARED_EXPERT_FORWARD = InstancePatch(
    "A shared expert that Transformers' block calls after the routed ones",
    "forward",
    why="Returns the result that the GPU has computed while the host ran the routed experts.",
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

# The chunked loss

CHUNKED_FORWARD = InstancePatch(
    "A causal language model, after `chunk_loss`",
    "forward",
    why="The head must know the labels. A pre-hook would not do, since PEFT calls `forward` directly.",
)
CHUNKED_HEAD = InstancePatch(
    "That model's head, during a training pass",
    "forward",
    why="Computes the loss in chunks, inside FSDP2's hooks, which gather the head's weight.",
)

# Lazy weights

PARAMETER_CLASS = InstancePatch(
    "An expert's `nn.Parameter`",
    "__class__",
    why="A weight becomes lazy, or plain again, in place, because an optimizer may already hold the parameter.",
)
STORAGE_CLASS = InstancePatch(
    "The `UntypedStorage` of a lazy parameter",
    "__class__",
    why="Libraries size their files by a storage's `nbytes`, and this one holds no memory.",
)

# Sharding and optimizers

MODEL_ZERO_GRAD = InstancePatch(
    "A model that is sharded with KT on",
    "zero_grad",
    why="After a forward pass `parameters()` gives some gathered copies, and the real gradients would pile up.",
)
ADD_ADAPTER = InstancePatch(
    "A `PeftModel` with sharded or chosen experts",
    "add_adapter",
    why="TRL copies the trained adapter into a new one, which must be sharded and split in the same way.",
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
ADAFACTOR_RMS = InstancePatch(
    "Transformers' `Adafactor`, while it steps one rank's experts",
    "_rms",
    why="It clips an update by its size over the whole stack of experts, of which this rank has a part.",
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

# The watchdog

EXCEPTHOOK = InstancePatch(
    "`sys`, while the watchdog runs",
    "excepthook",
    why="The other ranks must be told the error that ends this one. `faulthandler` reports crashes and SIGTERM.",
)
WATCHED_GENERATE = InstancePatch(
    "A sharded model with experts",
    "generate",
    why="It runs collectives before its first forward pass, so the ranks must meet, and the watchdog count, before it.",
)

# Saving and loading

_FSDP_CALLERS = "`accelerate.accelerator` and `transformers.trainer`, while they save a checkpoint"
_SAVING_TRAINER = "A `Trainer`, while it saves a checkpoint"
_LOADING_MODEL = "A model, during `fsdp2_load_full_state_dict`"

SAVE_FSDP_MODEL = InstancePatch(_FSDP_CALLERS, "save_fsdp_model", "The writer needs the checkpoint's plan.")
SAVE_FSDP_OPTIMIZER = InstancePatch(_FSDP_CALLERS, "save_fsdp_optimizer", "Upstream's write can fail on rank 0 alone.")
SAVE_ACCELERATOR_STATE = InstancePatch(
    "`accelerate.accelerator`, during `save_state` in one process",
    "save_accelerator_state",
    "The writer needs the checkpoint's plan, and a partial file must not have a whole model's name.",
)
GET_STATE_DICT = InstancePatch(
    "An `Accelerator`, during `save_state` and `save_model`",
    "get_state_dict",
    "`save_state` marks the entries that its plan leaves out. `save_model` writes a few layers at a time.",
)
LOAD_FSDP_OPTIMIZER = InstancePatch(
    "`accelerate.accelerator`, during `load_state` with `weights_only=False`",
    "load_fsdp_optimizer",
    "Upstream does not pass `load_kwargs` on to it.",
)
LOAD_CUSTOM_STATE = InstancePatch(
    "`accelerate.accelerator`, during `load_state`", "load_custom_state", "It runs whatever code the pickle holds."
)
LOADER_LOAD_STATE_DICT = InstancePatch(
    "A prepared data loader, during `load_state`",
    "load_state_dict",
    "A stateful loader would report its old position until the next batch.",
)
FILE_SYSTEM_READER = InstancePatch(
    "`torch.distributed.checkpoint`, while Accelerate loads or merges a sharded checkpoint",
    "FileSystemReader",
    "It runs whatever code `.metadata` holds, and opens whatever file that names.",
)
PLANNER_LOAD_BYTES = InstancePatch(
    "A `LoadPlanner`, while it reads a sharded checkpoint", "load_bytes", "It runs whatever code a stored value holds."
)
NAMED_PARAMETERS = InstancePatch(
    "A PEFT model, while upstream loads its adapter",
    "named_parameters",
    "PEFT looks up by name how to shard what it loads, and activation checkpointing changes the names.",
)
MODEL_STATE_DICT = InstancePatch(_LOADING_MODEL, "state_dict", "Upstream must not broadcast rank-local parameters.")
MODEL_LOAD_STATE_DICT = InstancePatch(_LOADING_MODEL, "load_state_dict", "Upstream loads only part of the entries.")
SAVE_PRETRAINED = InstancePatch(
    "A model with split experts, and any model while `Trainer` saves a checkpoint in one process",
    "save_pretrained",
    "It would write one rank's part of the experts, or rename them to a layout that a resume cannot load.",
)
UPLOAD_MODIFIED_FILES = InstancePatch(
    "A model, during `save_pretrained`",
    "_upload_modified_files",
    "It would upload before the parts are consolidated and the config has the right dtype.",
)
GET_OUTPUT_DIR = InstancePatch(_SAVING_TRAINER, "_get_output_dir", "The files go into a hidden draft first.")
SAVE_MODEL = InstancePatch(
    _SAVING_TRAINER, "save_model", "With `kt_trainable_experts`, it would write all the frozen experts each time."
)
PUSH_FROM_CHECKPOINT = InstancePatch(_SAVING_TRAINER, "_push_from_checkpoint", "The push must wait for the commit.")
SAVE_OPTIMIZER_AND_SCHEDULER = InstancePatch(
    _SAVING_TRAINER,
    "_save_optimizer_and_scheduler",
    "The writer needs the checkpoint's plan. In one process, an adapter alone lacks whatever trains beside it.",
)

# Quantized weights, and context parallelism

FOUR_BIT_WEIGHT_CLASS = InstancePatch(
    "The weight of a bitsandbytes `Linear4bit` under FSDP2 or ZeRO",
    "__class__",
    why="Accelerate shards it properly only as a plain `Parameter`, and PEFT merges only into a `Params4bit`.",
    until="FSDP2 and ZeRO keep a `Params4bit` and its scales.",
)
FOUR_BIT_FORWARD = InstancePatch(
    "A bitsandbytes `Linear4bit` with a bias, under FSDP2 or ZeRO",
    "forward",
    why="It swaps the bias's data for a copy in the compute dtype, which no later all-gather would refresh.",
    until="bitsandbytes casts the bias without storing the result.",
)
FOUR_BIT_MERGE, FOUR_BIT_UNMERGE = (
    InstancePatch(
        "A PEFT layer around a sharded `Linear4bit`",
        name,
        why="PEFT needs the whole weight, and replaces it with a new parameter that is not sharded.",
        until="PEFT merges into sharded 4-bit weights.",
    )
    for name in ("merge", "unmerge")
)
QUANTIZED_FSDP_PARAM_CLASS = InstancePatch(
    "FSDP2's `FSDPParam` of a quantized weight or its scale",
    "__class__",
    why="FSDP2 casts all of a unit's parameters to one dtype, and these must be gathered as they are.",
    until="FSDP2 takes a precision policy for a single parameter.",
)
QUANTIZER_STATE_DICT = InstancePatch(
    "A Transformers quantizer, during `save_pretrained`",
    "get_state_dict_and_metadata",
    why="Its result replaces the gathered `state_dict` that the caller gave, even if it has none of its own.",
    until="`save_pretrained` writes the state that it is given.",
)

# A `TorchFunctionMode` cannot take the place of the next three. It is switched off while it handles `backward`, so the
# layers that gradient checkpointing recomputes would silently attend to this rank's tokens only.
_FUNCTIONAL = "`torch.nn.functional`, inside a context parallel block"
CONTEXT_PARALLEL_ATTENTION = InstancePatch(
    _FUNCTIONAL,
    "scaled_dot_product_attention",
    why="Queries must attend to the other ranks' tokens. torch's ring attention has no CPU kernel and takes no mask.",
)
CONTEXT_PARALLEL_CROSS_ENTROPY, CONTEXT_PARALLEL_NLL_LOSS = (
    InstancePatch(_FUNCTIONAL, name, why="A mean on each rank would overweight the tokens of a rank with few labels.")
    for name in ("cross_entropy", "nll_loss")
)
CONTEXT_PARALLEL_ROUTER_LOSS = InstancePatch(
    "The module of a Transformers model family, inside a context parallel block",
    "load_balancing_loss_func",
    why="The router loss is a product of two means over tokens, so it is not the mean of the ranks' own losses.",
)
CONTEXT_PARALLEL_LABEL_SMOOTHER = InstancePatch(
    "A `Trainer`, inside a context parallel block",
    "label_smoother",
    why="It shifts and counts the labels within one rank's part of the sequence.",
    until="Trainer smooths labels over the whole sequence.",
)
CONTEXT_PARALLEL_GATHER = InstancePatch(
    "A context parallel `Trainer`, during evaluation",
    "gather_function",
    why="It gathers each sample once for every rank that shares it.",
    until="`gather_for_metrics` knows which ranks share a batch.",
)

# Hooks for the whole process

_ATEN = torch.library.Library("aten", "IMPL")
_BEFORE_STEP = "Before each optimizer's step"
DATA_ASSIGNMENT = GlobalHook(
    "As the kernel of `aten::_has_compatible_shallow_copy_type`, for tensors with a `__torch_dispatch__`",
    functools.partial(_ATEN.impl, "_has_compatible_shallow_copy_type", dispatch_key="PythonTLSSnapshot"),
    why="`tensor.data = weight` copies an address and dispatches nothing else, and a lazy weight has no memory.",
)
STALE_PARAMETERS = GlobalHook(
    _BEFORE_STEP,
    register_optimizer_step_pre_hook,
    why="An optimizer that `prepare` never saw would step on parameters that sharding has replaced.",
)
LEAN_STEPS = GlobalHook(
    _BEFORE_STEP,
    register_optimizer_step_pre_hook,
    why="Under `kt_expert_optimizer: lean`, an optimizer that `prepare` never saw would round its updates away.",
)
LOSS_SCALE_TO_HOST = GlobalHook(
    _BEFORE_STEP,
    register_optimizer_step_pre_hook,
    why="A fused optimizer would read the loss scale on the host before it has arrived from the GPU.",
)
FOUR_BIT_PARAMETER = GlobalHook(
    "When a module registers a parameter",
    torch.nn.modules.module.register_module_parameter_registration_hook,
    why="Notices the first 4-bit layer, without importing bitsandbytes, which takes seconds.",
)
