"""Sets up experts on the GPU: checks its results against the CPU's, and measures from how many tokens it is faster."""

import math
import time

import torch
from torch import nn

from accelerate_kt.config import keys
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.moe.layers.base import ExpertLayer
from accelerate_kt.moe.ops.streaming import Streamer
from accelerate_kt.moe.ops.transfer import PINNING_DEVICES
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.utils.log import announce

_FEW, _MANY = 16, 128  # tokens for each expert
_TOLERANCE = 0.05  # well above 16-bit rounding, and far below what wrong weights give


def streamer_for(device: torch.device) -> Streamer | None:
    """Make a streamer, or return None if experts cannot be streamed to this kind of device."""
    return Streamer(device) if device.type in PINNING_DEVICES else None


def require_device(settings: keys.Settings, device: torch.device) -> None:
    """Raise if the settings ask for a GPU that the job does not have."""
    if settings.get(keys.EXPERT_DEVICE) == "gpu" and streamer_for(device) is None:
        raise ValueError("`kt_expert_device` is gpu, but this job has no GPU (CUDA or XPU). Set it to auto or cpu.")


def start_streaming(
    model: nn.Module, settings: keys.Settings, device: torch.device, precision: torch.dtype | None, ranks: Ranks
) -> None:
    """Give the model's layers a streamer, if the settings and the device allow one. Collective.

    `precision` is autocast's dtype. All ranks take rank 0's threshold.
    """
    layers, choice = hosted_layers(model), settings.get(keys.EXPERT_DEVICE, keys.EXPERT_DEVICE.default)
    kept = settings.get(keys.NUM_GPU_EXPERTS, 0)
    if (choice == "cpu" and not kept) or all(layer.streamer for layer in layers):
        return
    if (streamer := streamer_for(device)) is None:
        if kept:
            announce("`kt_num_gpu_experts` is set, but this job has no GPU.")
        return
    threshold = {"gpu": 0, "cpu": math.inf}.get(choice, settings.get(keys.STREAM_THRESHOLD))
    streamer.is_measured, streamer.has_residents = threshold is None, kept > 0
    with ranks.failing_together():
        if layer := next((layer for layer in layers if layer.local_experts), None):
            dtype = precision or layer.dtype
            _require_same_results(layer, streamer, dtype)
            threshold = _break_even(layer, streamer, dtype) if threshold is None else threshold
    streamer.threshold = ranks.broadcast(threshold or 0)
    for layer in layers:
        layer.streamer = streamer
    if kept:
        with ranks.failing_together():
            _keep_on_gpu(layers, kept)


def _keep_on_gpu(layers: list[ExpertLayer], count: int) -> None:
    for layer in layers:
        try:
            layer.keep_busiest_on_gpu(count)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                f"With {count} experts of each layer, the GPU is full at `{layer.name}`. Lower `kt_num_gpu_experts`."
            ) from error
    if not any(layer.gpu_experts for layer in layers):
        announce("`kt_num_gpu_experts` keeps only frozen experts on the GPU, and this rank has none.")


def _require_same_results(layer: ExpertLayer, streamer: Streamer, dtype: torch.dtype) -> None:
    for streamed, expected in zip(layer.trial(_FEW, dtype, streamer), layer.trial(_FEW, dtype, None), strict=True):
        error, size = (streamed.float() - expected.float()).norm(), expected.float().norm()
        if not error <= _TOLERANCE * size and size.isfinite():
            raise RuntimeError(
                f"Streamed to {streamer.device}, `{layer.name}` gives results that are {error / size:.0%} from the "
                "CPU's, so the job stops. Set `kt_expert_device` to cpu, and check the GPU and its driver."
            )


def _break_even(layer: ExpertLayer, streamer: Streamer, dtype: torch.dtype) -> int:
    """Measure from how many tokens streaming an expert pays: the CPU's time grows with them, and a copy's does not."""

    def seconds(tokens: int, streamer: Streamer | None) -> float:
        times = []
        for _ in range(2):
            start = time.perf_counter()
            layer.trial(tokens, dtype, streamer)
            times.append(time.perf_counter() - start)
        return min(times)

    few, many, streamed = seconds(_FEW, None), seconds(_MANY, None), seconds(_FEW, streamer)
    per_token = max(many - few, many / 100) / (_MANY - _FEW)  # noise must not make it zero
    return max(1, math.ceil(_FEW + (streamed - few) / per_token))
