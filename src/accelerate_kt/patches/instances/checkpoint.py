"""Methods and functions that are replaced on one object while a checkpoint or a model is saved or loaded."""

from accelerate_kt.patching.patch import InstancePatch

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
PUSH_FROM_CHECKPOINT = InstancePatch(_SAVING_TRAINER, "_push_from_checkpoint", "The push must wait for the commit.")
SAVE_OPTIMIZER_AND_SCHEDULER = InstancePatch(
    _SAVING_TRAINER,
    "_save_optimizer_and_scheduler",
    "The writer needs the checkpoint's plan. In one process, an adapter alone lacks whatever trains beside it.",
)
