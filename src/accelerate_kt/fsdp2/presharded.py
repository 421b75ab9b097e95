"""Takes over a model that Transformers sharded while loading it. Each FSDP setting is applied, or refused by name."""

from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import DistributedType, fsdp2_apply_ac
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.distributed.tensor import DTensor

from accelerate_kt.bnb.find import four_bit_layers
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.replicas import average_gradients, run_under_autocast
from accelerate_kt.fsdp2.settings import ignored_entries
from accelerate_kt.fsdp2.units import managed_parameters, reshard
from accelerate_kt.patching.checks import marker
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.record import record_of, update_record

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from accelerate_kt.fsdp2.units import ShardedModule

    class PreshardedModel(ShardedModule, PreTrainedModel):
        """A model that was loaded with a `distributed_config`."""


def sharded_by_transformers(model: nn.Module) -> "PreshardedModel | None":
    """Return the model that Transformers sharded, which PEFT may have wrapped since, or None."""
    for module in model.modules():
        if isinstance(module, FSDPModule) and getattr(getattr(module, "config", None), "distributed_config", None):
            return cast("PreshardedModel", module) if marker(module, "_device_mesh") is not None else None
    return None


def switch_to_fsdp2(accelerator: Accelerator) -> None:
    """Give the job an FSDP2 plugin. Without one, upstream wraps the shards in DDP and saves them as if whole."""
    state = accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="FULL_STATE_DICT")
    if state.mixed_precision != "no":
        state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP


def adopt(accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """Apply the FSDP settings to the model, and replicate its adapters. Every rank must call it. Safe to repeat."""
    inner, plugin = sharded_by_transformers(model), accelerator.state.fsdp_plugin
    if inner is None or record_of(inner).get("is_adopted"):
        return model
    reshard(inner)
    with Ranks().failing_together():
        require_unquantized(inner)
        _require_applicable(accelerator, inner)
        _require_averaged(model, inner)
    update_record(inner, is_adopted=True)
    is_checkpointed = any(marker(module, "_checkpoint_wrapped_module") is not None for module in inner.modules())
    if plugin.activation_checkpointing and not is_checkpointed:
        fsdp2_apply_ac(accelerator, inner)
    if accelerator.device.type == "cpu":  # only an accelerator's driver can pin what is offloaded
        for managed in managed_parameters(inner):
            managed.pin_memory = False
    if not plugin.reshard_after_forward:
        inner.set_reshard_after_forward(False)
    dtype = getattr(plugin.mixed_precision_policy, "param_dtype", None)
    if dtype in (torch.bfloat16, torch.float16):
        run_under_autocast(model, accelerator.device, dtype)
        if any(p.requires_grad and p.itemsize == 2 and isinstance(p, DTensor) for p in model.parameters()):
            announce(
                "Transformers has sharded this model in 16 bits, so its weights get no fp32 copies, and small updates "
                'are rounded away. Load it with `dtype="float32"` to keep them.'
            )
    if added := [parameter for parameter in model.parameters() if not isinstance(parameter, DTensor)]:  # adapters
        for parameter in added:
            parameter.data = parameter.to(accelerator.device).contiguous()
            dist.broadcast(parameter.detach(), 0)
        average_gradients(model, added, root=inner)
    return model


def require_unquantized(model: nn.Module) -> None:
    """Refuse a 4-bit model that Transformers sharded: it takes the packed bytes for weights, and loses the scales."""
    if (inner := sharded_by_transformers(model)) and four_bit_layers(inner):
        raise ValueError(
            f"Transformers has already sharded this model{_tp_note(inner)}, which a quantized model cannot train "
            "under. Load it without `distributed_config`, and let `prepare` shard it with FSDP2."
        )


def _require_averaged(model: nn.Module, inner: "PreshardedModel") -> None:
    """Refuse adapters under tensor parallelism. PEFT splits some, and nothing averages those over the other ranks."""
    if not _tp_note(inner):
        return
    managed = {getattr(each._module_info.module, each._module_info.param_name) for each in managed_parameters(inner)}
    if added := [name for name, p in model.named_parameters() if p.requires_grad and p not in managed]:
        raise ValueError(
            f"Transformers has already sharded this model{_tp_note(inner)}, and `{added[0]}` was added afterward, "
            "so its gradients would not be averaged. To train adapters, load the model without `tp_size`."
        )


def _tp_note(model: "PreshardedModel") -> str:
    return " with tensor parallelism" if (model.config.distributed_config.tp_size or 1) > 1 else ""


def _require_applicable(accelerator: Accelerator, model: "PreshardedModel") -> None:
    """Refuse the settings that contradict how the model was sharded."""
    plugin, parallelism = accelerator.state.fsdp_plugin, accelerator.parallelism_config
    loaded = model.config.distributed_config
    policy = getattr(plugin.auto_wrap_policy, "func", plugin.auto_wrap_policy)
    layers = set(plugin.transformer_cls_names_to_wrap or ()) - set(model._no_split_modules or ())
    precision = getattr(plugin.mixed_precision_policy, "param_dtype", None)
    refused = {
        "`ignored_modules`": ignored_entries(plugin),
        "`fsdp_plan`": plugin.fsdp_plan,
        "`auto_wrap_policy`": policy is size_based_auto_wrap_policy or record_of(plugin).get("chose_no_wrap", False),
        "`transformer_cls_names_to_wrap`": layers,
        "`cpu_offload`": hasattr(plugin.cpu_offload, "pin_memory") and not loaded.fsdp_cpu_offload,
        "`mixed_precision`": loaded.fsdp_mixed_precision and precision not in (None, torch.bfloat16),
        "`cpu_ram_efficient_loading`": any(parameter.is_meta for parameter in model.parameters()),
        "context parallelism": getattr(parallelism, "cp_size", 1) > 1,
        "`dp_replicate_size`": getattr(parallelism, "dp_replicate_size", 1)
        not in (1, getattr(loaded, "dp_replicate_size", 1)),
    }
    if named := [name for name, is_asked in refused.items() if is_asked]:
        raise ValueError(
            f"Transformers has already sharded this model{_tp_note(model)}, so {' and '.join(named)} cannot be "
            "applied to it. Load it without `distributed_config`, or remove that from the FSDP settings and choose in "
            "`DistributedConfig`."
        )
    if (loaded.tp_size or 1) != getattr(parallelism, "tp_size", 1):
        raise ValueError(
            f"The model was loaded for tensor parallelism over {loaded.tp_size} ranks, which must get the same "
            f"batches. Pass `ParallelismConfig(tp_size={loaded.tp_size}, dp_shard_size={loaded.fsdp_size})`."
        )
