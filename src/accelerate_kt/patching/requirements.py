"""The names in other libraries that each feature relies on, although those libraries may change them at any time.

`checks.require` refuses a feature whose name is gone. The targets of patches are checked by `apply`, and need no line
here. `python -m tools.uses` lists what the source uses and this table lacks.
"""

from enum import StrEnum
from typing import NamedTuple


class Feature(StrEnum):
    """A feature that relies on other libraries' names. Its value is its name in error messages."""

    HOST_EXPERTS = "host experts"
    LORA = "LoRA on host experts"
    OPTIMIZERS = "this optimizer on several ranks"
    LOADING = "loading with KT on"
    FSDP2 = "FSDP2"
    TRAINER = "Trainer with KT or FSDP2"
    CONTEXT_PARALLEL = "context parallelism"
    FOUR_BIT = "training on 4-bit weights"
    ZERO = "quantized weights under DeepSpeed"
    WATCHDOG = "KT on several ranks"
    UNWRAPPING = "recursive unwrapping"
    EXPORT = "`export`"
    ESTIMATE = "`estimate`"


class Names(NamedTuple):
    """Some names in one module or class of another library."""

    owner: str
    names: tuple[str, ...]
    is_in_source: bool
    since: str  # an earlier release may lack them, and the code that uses them copes with that

    @property
    def library(self) -> str:
        return self.owner.replace(":", ".").partition(".")[0]


def has(owner: str, names: str, since: str = "") -> Names:
    """Require attributes of a module, or of a "module:Class"."""
    return Names(owner, tuple(names.split()), False, since)


def sets(module: str, names: str, since: str = "") -> Names:
    """Require attributes that only instances have. They are looked for in the source of a module or a package."""
    return Names(module, tuple(names.split()), True, since)


# The table starts with these releases. Earlier ones, which downstream packages fork, lack some of its names.
OLDEST = {"transformers": "5.17", "peft": "0.20"}

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_FULLY_SHARD = "torch.distributed.fsdp._fully_shard"
_MODULE_STATE = sets("torch.nn.modules.module", "_parameters _buffers _modules _forward_hooks _forward_pre_hooks")
_COMPILED = sets("torch._dynamo.eval_frame", "_orig_mod")
_TREES = has("torch.utils._pytree", "tree_leaves tree_map tree_map_only")
_GRAPH_TASK = has("torch._C", "_current_graph_task_id")
_CONVERSIONS = [
    has("transformers.core_model_loading", "WeightConverter WeightRenaming dot_natural_key rename_source_key"),
    has("transformers.conversion_mapping", "get_model_conversion_mapping"),
    has(_MODEL, "base_model_prefix"),
]
_SWAPPED_FACTORS = sets("peft.tuners.lora.layer", "_did_swap_in_out_features")

RECORD: dict[Feature, list[Names]] = {
    Feature.HOST_EXPERTS: [
        _MODULE_STATE,
        _COMPILED,
        _TREES,
        _GRAPH_TASK,
        has("torch", "_C _lazy_clone"),
        has("torch:Tensor", "_version _make_wrapper_subclass _backward_hooks _post_accumulate_grad_hooks"),
        has("torch.ops:aten", "_to_copy"),
        has("torch", "_has_compatible_shallow_copy_type"),
        has(
            "torch._C",
            "_autograd _swap_tensor_impl _is_fwd_grad_enabled _data_address _is_cow_tensor _storage_Use_Count",
        ),
        has("torch._C:_autograd", "_top_saved_tensors_default_hooks", since="2.8"),
        has("torch.autograd", "_profiler_enabled"),
        has("torch:UntypedStorage", "_cdata _checkpoint_offset"),
        has("torch.nn:Module", "_apply _call_impl"),
        has("torch.cpu", "_init_amx _is_amx_tile_supported _is_avx512_bf16_supported"),
        has("torch.amp.grad_scaler", "_MultiDeviceReplicator"),
        has("torch.amp:GradScaler", "_unscale_grads_"),
        has("torch._subclasses.fake_tensor", "FakeTensorMode"),
        sets("torch.utils.data.dataloader", "_iterator"),
        has("accelerate.state:AcceleratorState", "_shared_state _reset_state"),
        sets("accelerate.state", "_from_accelerator"),
        has("accelerate.accelerator", "load_custom_state save_accelerator_state save_fsdp_model save_fsdp_optimizer"),
        has("accelerate:Accelerator", "get_state_dict"),
        sets("accelerate.accelerator", "_models _optimizers _schedulers _dataloaders _custom_objects"),
        sets("accelerate.accelerator", "_is_accelerate_prepared _load_model_state_pre_hook"),
        sets("accelerate.data_loader", "base_dataloader use_stateful_dataloader initial_seed"),
        sets("accelerate.hooks", "_hf_hook _old_forward"),
        has("transformers.activations", "SiLUActivation"),
        has("transformers.integrations.moe", "_default_apply_gate"),
        sets("transformers.integrations.moe", "_apply_gate has_gate is_transposed"),
        sets("transformers.integrations.moe", "has_post_expert_norm", since="5.20"),
        sets("transformers.integrations.moe", "_apply_post_expert_norm", since="5.26"),
        sets("transformers.integrations.moe", "_is_expert_parallel", since="5.18"),
        sets("transformers.integrations.accelerate", "_no_placement_params"),
        sets("transformers.modeling_utils", "_keys_to_ignore_on_save"),
        sets("transformers.integrations.peft", "_hf_peft_config_loaded"),
        has(
            _MODEL, "is_gradient_checkpointing tie_weights save_pretrained _get_files_timestamps _upload_modified_files"
        ),
    ],
    Feature.LORA: [
        _SWAPPED_FACTORS,
        has("peft.tuners.lora.layer:ParamWrapper", "_activate_lora get_delta_weight merge"),
        sets("peft.tuners.lora.layer", "parameter_name base_layer"),
        has("peft.utils.other", "AuxiliaryTrainingWrapper"),
        sets("peft.utils.other", "original_module"),
        has("peft:PeftModel", "get_base_model peft_config disable_adapter"),
    ],
    Feature.OPTIMIZERS: [
        sets("bitsandbytes.optim.optimizer", "mng pid2config index2config optimizer_name min_8bit_size max_unorm"),
        has("torchao.optim.adam", "_AdamBase"),
        has("torchao.optim.adam:_AdamBase", "_new_buffer"),
        has("torchao.optim.subclass_8bit:OptimState8bit", "tensor_attrs"),
        has("transformers.optimization:Adafactor", "_rms"),
    ],
    Feature.LOADING: [
        *_CONVERSIONS,
        sets("transformers.modeling_utils", "_is_hf_initialized all_tied_weights_keys"),
        sets("transformers.quantizers.base", "pre_quantized"),
    ],
    Feature.FSDP2: [
        _MODULE_STATE,
        _COMPILED,
        _TREES,
        has("torch.distributed.fsdp:FSDPModule", "_get_fsdp_state"),
        has("torch.distributed.fsdp:FSDPModule", "set_reduce_scatter_unused_params", since="2.13"),
        sets(_FULLY_SHARD, "_fsdp_param_groups", since="2.13"),
        sets(_FULLY_SHARD, "_fsdp_param_group fsdp_params sharded_param _module_info param_dtype"),
        has(f"{_FULLY_SHARD}._fsdp_param", "FSDPParam"),
        has(f"{_FULLY_SHARD}._fsdp_param:FSDPParam", "init_dtype_attrs all_gather_inputs init_all_gather_outputs"),
        has("torch.distributed.tensor:DTensor", "_local_tensor _spec _op_dispatcher device_mesh to_local"),
        sets("torch.distributed.tensor._dispatch", "_custom_op_handlers"),
        sets("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "_checkpoint_wrapped_module checkpoint_fn"),
        has("torch.distributed.checkpoint._nested_dict", "flatten_state_dict unflatten_state_dict"),
        has("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
        has("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        has("torch.serialization", "_get_layout"),
        has("torch.distributed.distributed_c10d", "_get_default_store"),
        has("torch.distributed.utils", "_apply_to_tensors"),
        has("torch._utils", "_take_tensors"),
        has("torch.autograd:Variable", "_execution_engine"),
        has("accelerate:Accelerator", "_prepare_fsdp2"),
        sets("transformers.modeling_utils", "_no_split_modules"),
        sets("transformers.distributed", "_device_mesh distributed_config"),
    ],
    Feature.TRAINER: [
        has("transformers.trainer:Trainer", "_save _get_output_dir _push_from_checkpoint _get_num_items_in_batch"),
        has("transformers.trainer:Trainer", "_save_optimizer_and_scheduler"),
        has("transformers.trainer", "save_fsdp_model save_fsdp_optimizer"),
        sets("transformers.trainer", "_eval_dataloaders model_accepts_loss_kwargs"),
    ],
    Feature.CONTEXT_PARALLEL: [
        _GRAPH_TASK,
        has("torch.nn.modules.batchnorm", "_BatchNorm"),
        has("torch.nn.functional", "scaled_dot_product_attention cross_entropy nll_loss"),
        has("accelerate:Accelerator", "_prepare_cp"),
        sets("accelerate.accelerator", "_cp_context"),
        has("transformers:PreTrainedConfig", "_attn_implementation"),
        has(_MODEL, "_supports_context_parallel"),
        sets("transformers.configuration_utils", "rope_parameters"),
        sets("transformers.models.mixtral", "load_balancing_loss_func output_router_logits"),
        sets("transformers.models.qwen3", "layer_types"),
        sets("transformers.models.auto.modeling_auto", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
        sets("transformers.trainer", "_prepare_inputs gather_function label_smoother"),
        sets("transformers.trainer_pt_utils", "find_batch_size"),
    ],
    Feature.FOUR_BIT: [
        has("bitsandbytes.nn.modules", "Linear4bit Params4bit"),
        has("bitsandbytes.functional", "QuantState"),
        sets("bitsandbytes.nn.modules", "quant_state"),
        has("bitsandbytes.nn.modules", "_convert_weight_packed_for_cpu _convert_weight_packed_for_cpu_inverse", "0.49"),
        sets("bitsandbytes.nn.modules", "support_avx512bf16_for_cpu", since="0.49"),
        sets("bitsandbytes.functional", "packing_format_for_cpu", since="0.49"),
        sets("transformers.modeling_utils", "hf_quantizer is_loaded_in_4bit"),
        sets("transformers.quantizers.base", "get_state_dict_and_metadata"),
    ],
    Feature.ZERO: [
        sets("deepspeed.runtime.zero.partition_parameters", "ds_id"),
        has("deepspeed:zero", "GatheredParameters"),
    ],
    Feature.WATCHDOG: [
        _GRAPH_TASK,
        has("torch.distributed.distributed_c10d", "_world _set_pg_timeout"),
        has("torch.distributed:ProcessGroup", "_get_backend _get_sequence_number_for_group"),
        has("torch.distributed:ProcessGroupGloo", "_Options"),
        has("torch.distributed:ProcessGroupGloo._Options", "_timeout _devices _threads"),
        has("torch.distributed._functional_collectives", "wait_tensor"),
        has(_FULLY_SHARD, "_fsdp_collectives _fsdp_param_group"),
    ],
    Feature.UNWRAPPING: [
        _MODULE_STATE,
        _COMPILED,
        has("torch.nn:Module", "_compiled_call_impl"),
        sets("torch.distributed._composable_state", "_insert_module_state"),
        sets("accelerate.accelerator", "_original_forward"),
    ],
    Feature.EXPORT: [
        *_CONVERSIONS,
        _SWAPPED_FACTORS,
        has(_MODEL, "_from_config"),
        sets("transformers.configuration_utils", "_name_or_path"),
        has("peft.utils", "ModulesToSaveWrapper"),
        has("peft.tuners", "lora"),
        sets("peft.tuners.lora.layer", "fan_in_fan_out"),
    ],
    Feature.ESTIMATE: [
        has(_MODEL, "_from_config"),
        has("transformers:PreTrainedConfig", "_attn_implementation"),
    ],
}
