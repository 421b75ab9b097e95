"""What `prepare` tells the user about a model's experts."""

import torch
from accelerate import Accelerator
from torch import nn

from accelerate_kt.config import keys
from accelerate_kt.config.plugin import settings_of
from accelerate_kt.distributed.cpu_affinity import nodes_spanned
from accelerate_kt.fsdp2.units import is_sharded
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.summary import describe
from accelerate_kt.quantization.registry import requested_format
from accelerate_kt.utils.limits import local_ranks
from accelerate_kt.utils.log import announce


def announce_summary(accelerator: Accelerator, model: nn.Module) -> None:
    """Log where the model runs, what slows it, and which settings have no effect. Silent for a dense model."""
    if not hosted_layers(model):
        return
    sharding = f", under FSDP2 on {accelerator.num_processes} ranks" if is_sharded(model) else ""
    announce(
        f"{describe(model)} Threads for each rank: {torch.get_num_threads()}. "
        f"The rest of the model runs on {accelerator.device.type}{sharding}."
    )
    if (nodes := nodes_spanned()) > 1:
        announce(
            f"Each of this machine's {local_ranks()} ranks spans {nodes} NUMA nodes, which slows the experts. "
            f"With a multiple of {nodes} ranks, each is kept on one."
        )
    settings = settings_of(accelerator.state.kt_config)
    if (name := settings.get(keys.EXPERT_WEIGHT_FORMAT)) and requested_format(name) is None:
        announce(f"`kt_expert_weight_format` is {name}, which converts nothing. To quantize experts, use int8 or nl4.")
    if settings.get(keys.EXPERT_OPTIMIZER) == "lean" and describe(model).mode == "lora":
        announce("`kt_expert_optimizer` is lean, but no expert trains in full. Adapters keep their fp32 weights.")
    if unused := [key.name for key in settings if key.reader == "kt-kernel"]:
        lora = " Adapters come from PEFT's LoraConfig." if any("lora" in name for name in unused) else ""
        announce(f"The engine does not use {', '.join(unused)}: only kt-kernel reads them.{lora}")
