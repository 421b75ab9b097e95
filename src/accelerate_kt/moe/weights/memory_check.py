"""Telling a job that it cannot fit in the machine's memory, before its experts are read.

`share` is the fraction of the model that this machine will hold.
"""

from collections.abc import Collection

import torch
from torch import nn

from accelerate_kt.kernels.adamw import BYTES_PER_WEIGHT
from accelerate_kt.quantization.registry import StorageFormat, bytes_per_weight
from accelerate_kt.utils.limits import host_memory
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.record import record_of

Formats = dict[nn.Parameter, StorageFormat]
_WITH_GRADIENT, _WITH_ADAMW = (8, 4), (16, BYTES_PER_WEIGHT)  # bytes for a weight that trains: exact, and lean


def warn_before_loading(model: nn.Module, experts: Formats, dense: Collection[nn.Parameter], share: float) -> None:
    """Warn if even the frozen model will not fit. It is no error, since the script may yet choose another format."""
    needed = share * _bytes(experts | _on_host(dense), None)
    if needed > host_memory(with_swap=True):
        announce(f"Even frozen, the model will need {_shortage(needed)}. {_remedy(model)}")


def require_host_memory(
    model: nn.Module, experts: Formats, mapped: Collection[nn.Parameter], share: float, may_train: bool
) -> None:
    """Raise if the experts and their gradients cannot fit. Only warn about AdamW's state, which is a guess.

    Those that are `mapped` from the expert cache need no memory.
    """
    dense = [parameter for parameter in model.parameters() if parameter not in experts]
    experts = {parameter: format for parameter, format in experts.items() if parameter not in mapped}
    present, certain = host_memory(with_swap=True), share * _bytes(experts, _WITH_GRADIENT if may_train else None)
    if certain > present:
        raise MemoryError(f"The experts need at least {_shortage(certain)}, so they were not loaded. {_remedy(model)}")
    if may_train and (likely := share * _bytes(experts | _on_host(dense), _WITH_ADAMW)) > present:
        announce(f"With AdamW, and before any activations, this job will need {_shortage(likely)}. {_remedy(model)}")


def _on_host(dense: Collection[nn.Parameter]) -> Formats:
    return {} if torch.accelerator.is_available() else {parameter: parameter.dtype for parameter in dense}


def _bytes(formats: Formats, if_trained: tuple[float, float] | None) -> float:
    def each(parameter: nn.Parameter) -> float:
        if if_trained and parameter.requires_grad:
            return if_trained["rounding_key" in record_of(parameter)]
        return bytes_per_weight(formats[parameter])

    return sum(parameter.numel() * each(parameter) for parameter in formats)


def _shortage(needed: float) -> str:
    return f"{needed / 1e9:,.1f} GB on this machine, which has {host_memory(with_swap=True) / 1e9:,.1f} GB"


def _remedy(model: nn.Module) -> str:
    name = getattr(getattr(model, "config", None), "name_or_path", "") or "MODEL"
    return (
        "Set `kt_expert_optimizer` to lean, choose some in `kt_trainable_experts`, or freeze the experts and train "
        "adapters. For frozen ones, set `kt_expert_weight_format` to int8 or nl4, or name a folder on a fast disk in "
        "`kt_expert_cache`. Or add machines. "
        f"`accelerate-kt estimate {name}` lists what fits."
    )
