"""`describe`: a summary of a model's host experts, for the user to read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from accelerate_kt.moe.registry import hosted_layers


@dataclass(frozen=True, kw_only=True)
class ExpertSummary:
    """A model's host experts, as this rank sees them.

    Attributes:
        expert_layers: How many layers run on the engine. 0 for a model that was not prepared with KT on.
        experts: How many experts those layers hold, over all ranks.
        local_experts: How many of them this rank holds.
        host_bytes: The size of this rank's expert weights and adapters.
        mode: `full` if any expert weight trains, `lora` if only their adapters do, else `frozen`.
        weight_format: How their weights are stored, such as `bf16` or `int4`.
        stream_threshold: An expert with at least this many tokens is streamed to the GPU. None if none ever is.
        is_mapped: Whether the frozen weights among `host_bytes` are mapped from `kt_expert_cache`.
        chosen_experts: How many experts `kt_trainable_experts` names, over all ranks. None if it is not set.
        expert_optimizer: `lean` if that optimizer trains any of the weights, else `exact`.
        gpu_experts: How many of this rank's experts stay on its GPU too, for `kt_num_gpu_experts`.
    """

    expert_layers: int
    experts: int
    local_experts: int
    host_bytes: int
    mode: str
    weight_format: str = ""
    stream_threshold: int | None = None
    is_mapped: bool = False
    chosen_experts: int | None = None
    expert_optimizer: str = "exact"
    gpu_experts: int = 0

    def __str__(self) -> str:
        if not self.expert_layers:
            return "no experts run on the host"
        training = {"frozen": "The experts are frozen", "lora": "Their adapters train", "full": "Their weights train"}
        place = {None: "run on the CPU", 0: "are streamed to the GPU"}.get(
            self.stream_threshold,
            f"run on the CPU, but an expert with {self.stream_threshold} tokens or more is streamed",
        )
        memory = "that are mapped from disk" if self.is_mapped else "of host memory"
        chosen = f" in {self.chosen_experts} chosen experts" if self.chosen_experts else ""
        on_gpu = f" {self.gpu_experts} of them stay on its GPU." if self.gpu_experts else ""
        lean = ", with the lean optimizer" if self.expert_optimizer == "lean" else ""
        return (
            f"{self.expert_layers} expert layers {place}. This rank holds {self.local_experts} of their "
            f"{self.experts} experts, in {self.host_bytes / 1e6:,.1f} MB {memory}, as {self.weight_format}.{on_gpu} "
            f"{training[self.mode]}{chosen}{lean}."
        )


def describe(model: nn.Module) -> ExpertSummary:
    """Summarize the host experts of a prepared model."""
    layers = hosted_layers(model)
    parameters = {slot.parameter: slot for layer in layers for slot in layer.slots()}
    trainable = [slot for parameter, slot in parameters.items() if parameter.requires_grad]
    thresholds = [layer.streamer.threshold for layer in layers if layer.streamer]
    chosen = [layer.chosen for layer in layers if layer.chosen is not None]
    is_lean = any(layer.is_lean and slot.parameter.requires_grad for layer in layers for slot in layer.matrix_slots())
    return ExpertSummary(
        expert_layers=len(layers),
        experts=sum(layer.num_experts for layer in layers),
        local_experts=sum(len(layer.local_experts) for layer in layers),
        host_bytes=_local_bytes(parameters),
        mode="frozen" if not trainable else "lora" if all(slot.is_adapter for slot in trainable) else "full",
        weight_format=" and ".join(sorted({name for layer in layers for name in layer.stored_as()})),
        stream_threshold=next((int(each) for each in thresholds if each < math.inf), None),
        gpu_experts=sum(len(layer.gpu_experts) for layer in layers),
        is_mapped=any(layer.is_mapped for layer in layers),
        chosen_experts=sum(map(len, chosen)) if chosen else None,
        expert_optimizer="lean" if is_lean else "exact",
    )


def _local_bytes(parameters: Iterable[nn.Parameter]) -> int:
    # Not at the top, since `import accelerate` loads this module and must not load DTensor.
    from accelerate_kt.moe.weights.storage import local_weights, on_disk_storage

    return sum(local_weights(parameter.detach()).nbytes for parameter in parameters if not on_disk_storage(parameter))
