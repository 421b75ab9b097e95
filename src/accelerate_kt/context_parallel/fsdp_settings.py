"""Switching FSDP2 on for context parallelism, which needs it to average gradients over the ranks of a sequence."""

import copy
import os
import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from accelerate import utils
from accelerate.utils.constants import FSDP_SHARDING_STRATEGY

from accelerate_kt.utils.log import announce

_SWITCHED_ON = (
    "Context parallelism needs FSDP2, so FSDP2 is switched on. Unless set otherwise, it wraps each transformer layer "
    "and saves a full state dict."
)
_CARRIED_OVER = (
    "Context parallelism needs FSDP2, so the FSDP1 settings are carried over to FSDP2. Those for prefetching, "
    "`use_orig_params` and `sync_module_states` are dropped, and `dp_replicate_size` decides what is replicated."
)
_RESHARDING = ("FULL_SHARD", "HYBRID_SHARD")


def fsdp2_plugin(given: utils.FullyShardedDataParallelPlugin | None) -> utils.FullyShardedDataParallelPlugin:
    """Return an FSDP2 plugin: the given one, its translation from FSDP1, or a default."""
    if given is not None and given.fsdp_version == 2:
        return given
    warnings.warn(_SWITCHED_ON if given is None else _CARRIED_OVER, stacklevel=2)
    if given is not None:
        return _from_fsdp1(given)
    return utils.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy=os.environ.get("FSDP_AUTO_WRAP_POLICY", "TRANSFORMER_BASED_WRAP"),
        state_dict_type=os.environ.get("FSDP_STATE_DICT_TYPE", "FULL_STATE_DICT"),
    )


def _from_fsdp1(old: utils.FullyShardedDataParallelPlugin) -> utils.FullyShardedDataParallelPlugin:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    new = copy.copy(old)
    new.fsdp_version = 2
    new.reshard_after_forward = (old.reshard_after_forward or old.sharding_strategy).name in _RESHARDING
    new.sharding_strategy = new.backward_prefetch = new.forward_prefetch = None
    new.use_orig_params = new.sync_module_states = new.param_init_fn = None
    new.cpu_offload = old.cpu_offload.offload_params
    new.set_cpu_offload()
    if (policy := old.mixed_precision_policy) is not None:
        new.mixed_precision_policy = MixedPrecisionPolicy(policy.param_dtype, policy.reduce_dtype)
    if old.state_dict_type.name == "LOCAL_STATE_DICT":
        new.set_state_dict_type("SHARDED_STATE_DICT")
    return new


def validate_with_fsdp2(validate: Callable[[Namespace], tuple[Any, ...]], args: Namespace) -> tuple[Any, ...]:
    """Run the launcher's checks, and switch FSDP2 on if `cp_size` is above 1.

    Left alone, the launcher refuses `cp_size` without FSDP2, and ignores it without `--use_parallelism_config`.
    """
    if args.parallelism_config_cp_size > 1:
        args.use_parallelism_config = False
    result = validate(args)
    args = result[0]
    size = args.parallelism_config_cp_size
    if not isinstance(size, int) or size < 2:  # a launch file may hold anything
        return result
    args.use_parallelism_config = True
    if args.use_deepspeed or args.use_megatron_lm or args.tpu:
        raise ValueError("A context parallel job runs under FSDP2, not with DeepSpeed, Megatron-LM or a TPU.")
    asks_for_fsdp = args.use_fsdp or "use_fsdp" in getattr(args, "nondefault", ())
    if asks_for_fsdp and str(args.fsdp_version) == "2":
        return result
    announce(_CARRIED_OVER if asks_for_fsdp else _SWITCHED_ON)
    if asks_for_fsdp:
        strategy = _strategy(args.fsdp_reshard_after_forward) or _strategy(args.fsdp_sharding_strategy)
        args.fsdp_reshard_after_forward = strategy in _RESHARDING
    args.use_fsdp, args.multi_gpu, args.fsdp_version = True, False, "2"
    args.fsdp_auto_wrap_policy = args.fsdp_auto_wrap_policy or "TRANSFORMER_BASED_WRAP"
    layout = args.fsdp_state_dict_type or "FULL_STATE_DICT"
    args.fsdp_state_dict_type = "SHARDED_STATE_DICT" if layout == "LOCAL_STATE_DICT" else layout
    return result


def _strategy(setting: object) -> str | None:
    """Return the name of an FSDP1 sharding strategy that was given by name or by number."""
    numbered = {str(number): name for number, name in enumerate(FSDP_SHARDING_STRATEGY, 1)}
    name = numbered.get(str(setting), str(setting).upper())
    return name if name in FSDP_SHARDING_STRATEGY else None
