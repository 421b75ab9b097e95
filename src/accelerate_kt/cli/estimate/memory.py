"""The bytes that a job needs, modeled on how the experts, FSDP2 and loading allocate them."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from accelerate_kt.chunked_loss import CHUNK_TOKENS
from accelerate_kt.cli.estimate.shape import Block, Experts, Shape
from accelerate_kt.config.values import EXPERTS_BY_LAYER
from accelerate_kt.kernels.adamw import BYTES_PER_WEIGHT
from accelerate_kt.moe.ops.schedule import STREAMED_ROWS, STREAMED_WEIGHTS
from accelerate_kt.moe.ops.streaming import IN_FLIGHT
from accelerate_kt.moe.trainable import experts_in_share
from accelerate_kt.moe.weights.prefetch import LOOKAHEAD
from accelerate_kt.quantization.base import Format
from accelerate_kt.quantization.registry import StorageFormat, bytes_per_weight, requested_format

MODES = ("frozen", "lora", "full")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_FP32 = 4
_BF16 = 2
_LOSS = 3 * _FP32  # for each logit: its log-probability, and two gradients
_GRADIENTS = 0.5  # that a layer's backward pass holds at once, as a share of the layer's activations
_NORM_BACKWARD = 5 * _FP32  # for each value of a norm that is written in torch
_HIDDEN_STATES = 2  # copies of the hidden states outside any layer, such as their gradient
_PROCESS = 0.5e9  # Python with torch, Transformers and PEFT
_DEQUANTIZING = 1.5  # for each weight of a streamed group: the index of each byte of its larger projection
_FRAGMENTATION = 1.5  # on the host, freed temporaries leave gaps between the activations that are kept
_CUDA_ON_HOST, _CUDA_ON_GPU = 1e9, 1e9  # allowances for CUDA's libraries and context, not measured

Parts = dict[str, float]
_parsed_choice = functools.lru_cache(maxsize=1)(EXPERTS_BY_LAYER.read)


class Optim(NamedTuple):
    """What an optimizer needs beside an fp32 weight and its gradient."""

    state: float  # bytes for each weight
    copies: int  # in fp32, that its step on the CPU makes of one tensor at a time
    is_batched: bool  # on a GPU, where its step then makes one copy of all tensors at once


OPTIMS = {
    "adamw": Optim(8, 2, True),
    "adamw_8bit": Optim(2 + 8 / 256, 5, False),
    "adafactor": Optim(0, 2, False),
    "adagrad": Optim(4, 1, True),
}


@dataclass(frozen=True)
class Job:
    """The settings of a training job that decide its memory."""

    mode: str = "lora"
    dtype: str = "bf16"
    ranks: int = 1
    machines: int = 1
    tokens: int = 1024  # in one forward pass of one rank
    lora_rank: int = 8
    gradient_checkpointing: bool = False
    kt_expert_weight_format: str | None = None
    kt_expert_device: str = "cpu"
    retains: bool = False  # the experts' activations, under gradient checkpointing
    offload_activations: bool = False  # those that gradient checkpointing keeps
    chunked_loss: bool = False
    reference_model: bool = False
    kt_expert_cache: str | None = None
    kt_offload_dense: bool = False
    optim: str = "adamw"
    kt_expert_optimizer: str = "exact"
    kt_trainable_experts: str | None = None  # as JSON
    trainable_share: float | None = None  # of each layer's experts, for a job whose choice is not known yet
    frozen_dense: bool = False
    kt_num_gpu_experts: int = 0

    @property
    def streams(self) -> bool:
        return self.kt_expert_device != "cpu" or self.kt_num_gpu_experts > 0

    @property
    def trains_dense(self) -> bool:
        return self.mode == "full" and not self.frozen_dense

    @property
    def is_lean(self) -> bool:
        return self.mode == "full" and self.kt_expert_optimizer == "lean"

    @property
    def has_frozen_experts(self) -> bool:
        return self.mode != "full" or self.kt_trainable_experts is not None or self.trainable_share is not None

    def trained(self, layer: Experts) -> float:
        """Return the fraction of a layer's experts that train, if any do."""
        if self.kt_trainable_experts is not None:
            return len(_parsed_choice(self.kt_trainable_experts).get(layer.number, ())) / layer.count
        return experts_in_share(self.trainable_share or 1, layer.count) / layer.count

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.machines

    @property
    def value_bytes(self) -> int:
        """The bytes of one activation, or of one frozen dense weight."""
        return DTYPES[self.dtype].itemsize

    def expert_format(self, shape: Shape) -> StorageFormat:
        """Return the format in which `prepare` would store frozen experts."""
        asked = DTYPES[self.dtype]
        is_lossless = torch.promote_types(shape.saved_as, asked) == asked
        return (
            requested_format(self.kt_expert_weight_format)
            or shape.quantized_as
            or (shape.saved_as if is_lossless else asked)
        )


@dataclass(frozen=True)
class Estimate:
    """The bytes that a job needs, by what they are used for."""

    host: Parts  # while training, on the fullest machine
    gpu: Parts  # on each GPU
    loading: float  # the host's peak before training starts
    disk: float  # for the expert cache

    @property
    def training(self) -> float:
        return sum(self.host.values())

    @property
    def host_needed(self) -> float:
        return max(self.training, self.loading)

    @property
    def gpu_needed(self) -> float:
        return sum(self.gpu.values())


def estimate(shape: Shape, job: Job, has_gpu: bool) -> Estimate:
    """Estimate a job's peak memory, with the dense part on a GPU or on the host."""
    dense, offloaded = _dense_on_rank(shape, job, has_gpu)
    processes = job.local_ranks * (_PROCESS + has_gpu * _CUDA_ON_HOST)
    of_ranks = {name: job.local_ranks * size for name, size in (offloaded if has_gpu else dense).items()}
    host = _added(_experts_on_machine(shape, job), of_ranks, {"Python and libraries": processes})
    gpu = dense | {"Python and libraries": _CUDA_ON_GPU} if has_gpu else {}
    if has_gpu and job.streams:
        host["Streaming"] = _streaming(shape, job)[0]
    if has_gpu and job.kt_num_gpu_experts and job.has_frozen_experts:
        shares = [(each, min(job.kt_num_gpu_experts, math.ceil(each.count / job.ranks))) for each in shape.experts]
        resident = sum(each.weights.count * kept / each.count for each, kept in shares) * (1 + job.reference_model)
        gpu["Experts"] = resident * bytes_per_weight(job.expert_format(shape))

    # Until `prepare`, every rank has all adapters and the dense part. In its saved type, that is a view of the file.
    copies = job.local_ranks if DTYPES[job.dtype] != shape.saved_as or shape.quantized_as else 1
    adapters = _FP32 * job.lora_rank * sum(layer.weights.lora for layer in shape.experts) * (job.mode == "lora")
    whole = (1 + job.reference_model) * copies * shape.dense.count * job.value_bytes
    loading = (
        processes + max(whole, offloaded.get("Other weights", 0)) + max(job.local_ranks * adapters, host["Experts"])
    )
    experts = sum(layer.weights.count for layer in shape.experts) * bytes_per_weight(job.expert_format(shape))
    return Estimate(host, gpu, loading, experts if job.kt_expert_cache else 0)


def _streaming(shape: Shape, job: Job) -> tuple[float, float, float]:
    """Return the bytes of streaming's pinned buffers on this machine, and on each GPU between layers and in one."""
    layer = max(shape.experts, key=lambda layer: layer.weights.count / layer.count)
    expert, storage = layer.weights.count / layer.count, job.expert_format(shape)
    group, trains = max(expert, min(STREAMED_WEIGHTS, layer.weights.count)), job.mode == "full"
    master = min(_BF16 if job.is_lean else _FP32, job.value_bytes)
    transferred = group * (master if trains else bytes_per_weight(storage))
    dequantizes = isinstance(storage, Format) and job.has_frozen_experts
    upcast = group * job.value_bytes * (trains + (transferred < group * job.value_bytes))
    rows = min(job.tokens * layer.top_k, max(STREAMED_ROWS, job.tokens * job.ranks))
    # A group's inputs, outputs and their gradients, and the sums for all of this rank's tokens.
    activations = rows * (shape.hidden_size + layer.gate_up_size) * (2 * job.value_bytes + _FP32)
    activations += 2 * job.ranks * job.tokens * shape.hidden_size * _FP32
    working = upcast + max(activations, dequantizes * group * _DEQUANTIZING)
    # Weights that are page-locked where they lie pass through no buffer.
    staged = 2 * transferred if trains else transferred if job.kt_expert_cache else 2 * rows * _FP32 + transferred / 32
    pinned = IN_FLIGHT * _pinned(staged)
    return job.local_ranks * 2 * pinned, IN_FLIGHT * transferred, IN_FLIGHT * transferred + working


def _experts_on_machine(shape: Shape, job: Job) -> Parts:
    trainable = frozen = frozen_adapters = largest = 0.0
    for layer in shape.experts:
        share, trained = _share(layer, job), job.trained(layer)
        weights, adapters = share * layer.weights.count, share * job.lora_rank * layer.weights.lora
        trainable += trained * {"frozen": 0, "lora": adapters, "full": weights}[job.mode]
        # Beside chosen experts, the whole stack stays.
        frozen += weights * ((job.mode != "full" or trained < 1) + job.reference_model)
        frozen_adapters += adapters * (job.mode == "lora" and trained < 1)
        largest = max(largest, (job.mode == "full") * share * trained * layer.weights.largest)
    if job.kt_expert_cache:  # the page cache must hold the layer that runs, and those that are being read
        frozen = min(frozen, (1 + LOOKAHEAD) * max(_share(layer, job) * layer.weights.count for layer in shape.experts))
    master, optim = _BF16 if job.is_lean else _FP32, OPTIMS[job.optim]
    if job.is_lean:  # accumulating takes one more gradient of a layer
        training = trainable * (BYTES_PER_WEIGHT - _BF16) + 1.5 * largest * _BF16
    else:
        training = trainable * (_FP32 + optim.state) + optim.copies * largest * _FP32
    kept = [_kept_by_experts(layer, shape, job) for layer in shape.experts]
    return {
        "Experts": frozen * bytes_per_weight(job.expert_format(shape)) + frozen_adapters * _FP32 + trainable * master,
        "Gradients and optimizer": training,
        "Activations": _FRAGMENTATION * (max(kept) if job.gradient_checkpointing and not job.retains else sum(kept)),
    }


def _share(layer: Experts, job: Job) -> float:
    """Return the fraction of a layer's experts on the first machine. Each rank's number of them is rounded up."""
    return min(1, job.local_ranks * math.ceil(layer.count / job.ranks) / layer.count)


def _kept_by_experts(layer: Experts, shape: Shape, job: Job) -> float:
    """Return the bytes that one layer's experts save for the backward pass, on one machine."""
    tokens, share = job.ranks * job.tokens, _share(layer, job)
    # A token goes once to each rank that holds any of its experts.
    copies = job.local_ranks * (1 - (1 - share / job.local_ranks) ** layer.top_k)
    factors = (job.mode == "lora") * share * job.lora_rank * layer.weights.lora * _FP32  # laid out by expert
    return tokens * job.value_bytes * (copies * shape.hidden_size + share * layer.top_k * layer.gate_up_size) + factors


def _dense_on_rank(shape: Shape, job: Job, has_gpu: bool) -> tuple[Parts, Parts]:
    """Return what one rank's dense part takes where it computes, at its peak, and what it has offloaded to the host."""
    adapters = job.lora_rank * shape.dense.lora
    trainable = {"frozen": adapters, "lora": 0, "full": job.trains_dense * shape.dense.count}[job.mode]
    frozen = shape.dense.count * ((not job.trains_dense) + job.reference_model)
    offloads = has_gpu and job.kt_offload_dense
    optim, largest = OPTIMS[job.optim], min(trainable, shape.dense.largest)
    if optim.is_batched:
        step = (trainable if has_gpu and not offloads else optim.copies * largest) / job.ranks
    else:  # on several ranks, a tensor and its gradient are gathered
        step = (optim.copies + 2 * (job.ranks > 1)) * largest
    shards = {
        "Other weights": (frozen * job.value_bytes + trainable * _FP32) / job.ranks,
        "Gradients and optimizer": trainable * (_FP32 + optim.state) / job.ranks + step * _FP32,
    }
    offloaded: Parts = {}
    if offloads:
        shards["Other weights"] *= shape.pinned / shape.dense.count
        shards, offloaded = {}, shards
    if has_gpu and job.offload_activations:
        offloaded["Activations"] = len(shape.blocks) * _pinned(job.tokens * shape.hidden_size * job.value_bytes)
    return _added(shards, max(_phases(shape, job, has_gpu), key=lambda parts: sum(parts.values()))), offloaded


def _phases(shape: Shape, job: Job, has_gpu: bool) -> Iterator[Parts]:
    """Yield what a rank holds beside its shards, at each moment that can be its peak."""
    streams, slack = has_gpu and job.streams, 1 if has_gpu else _FRAGMENTATION
    idle, busy = ({"Streaming": size} if streams else {} for size in _streaming(shape, job)[1:])
    row = job.tokens * shape.hidden_size * job.value_bytes
    # With streaming, the experts' inputs stay on the GPU too.
    kept = [slack * job.tokens * _kept_by_block(block, job) + streams * row for block in shape.blocks]
    if job.gradient_checkpointing:
        saved = 0 if has_gpu and job.offload_activations else slack * len(kept) * row
    else:  # nothing is saved before the first weight that trains
        first = next(index for index, block in enumerate(shape.blocks) if block.experts)
        saved = sum(kept[first + 1 :] if job.mode == "lora" or job.frozen_dense else kept)
    offloads, table = has_gpu and job.kt_offload_dense, shape.vocab_size * shape.hidden_size
    others = max(shape.dense.count - sum(block.weights for block in shape.blocks) - 2 * table, 0)  # a vision tower, say

    def holding(gathered: float, activations: float) -> Parts:
        """Count whole weights only where FSDP2 gathers them, and with their gradients if they train."""
        weights = (offloads or job.ranks > 1) * (others + gathered) * job.value_bytes * (1 + job.trains_dense)
        return {"Other weights": weights, "Activations": activations}

    if offloads:  # `prepare` shards the head on the GPU, while the embedding is still there
        yield holding((2 + 1 / job.ranks) * table, 0)
    around = saved + _HIDDEN_STATES * row
    # The head is gathered through a buffer. On several ranks, the last one is freed only at the next gathering.
    yield holding((2 + (offloads and job.ranks > 1) / job.ranks) * table, around) | idle
    logits = shape.vocab_size * (min(job.tokens, CHUNK_TOKENS) if job.chunked_loss else job.tokens)
    yield holding(min(job.ranks, 2) * table, around + logits * _LOSS) | idle
    for block, own in zip(shape.blocks, kept, strict=True):  # its backward pass
        gathered = block.weights * min(job.ranks, 2)  # several ranks gather the next layer ahead
        replayed = around + job.gradient_checkpointing * own
        yield holding(gathered, replayed + max(_GRADIENTS * own, _NORM_BACKWARD * row / job.value_bytes)) | idle
        yield holding(gathered, replayed) | (busy if block.experts else idle)


def _added(*all_parts: Parts) -> Parts:
    return {name: sum(each.get(name, 0) for each in all_parts) for parts in all_parts for name in parts}


def _pinned(size: float) -> int:
    """Return the bytes that torch pins for a tensor of this size."""
    return 2 ** math.ceil(math.log2(size))


def _kept_by_block(block: Block, job: Job) -> float:
    """Return the bytes for each token that one layer's dense part saves for the backward pass."""
    # Norms compute in fp32, and so do PEFT's adapters.
    kept = block.outputs * job.value_bytes + block.normed * _FP32
    if job.trains_dense:
        return kept + (block.inputs + block.normed) * job.value_bytes
    return kept + (job.mode == "frozen") * block.adapted * _FP32
