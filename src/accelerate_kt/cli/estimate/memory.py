"""The bytes that a job needs, modeled on how the experts, FSDP2 and loading allocate them."""

import math
from dataclasses import dataclass

import torch

from accelerate_kt.cli.estimate.shape import Block, Experts, Shape
from accelerate_kt.moe.ops.schedule import STREAMED_ROWS, STREAMED_WEIGHTS
from accelerate_kt.moe.ops.streaming import IN_FLIGHT
from accelerate_kt.quantization.base import Format
from accelerate_kt.quantization.registry import StorageFormat, bytes_per_weight, requested_format

MODES = ("frozen", "lora", "full")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_FP32 = 4
_GRADIENT_AND_MOMENTS = 3 * _FP32
_LOSS = 3 * _FP32  # for each logit: its log-probability, and two gradients
_PROCESS = 0.5e9  # Python with torch, Transformers and PEFT
_DEQUANTIZING = 8  # for each weight of a streamed group: its larger projection, twice in fp32 and once unpacked
_FRAGMENTATION = 1.5  # on the host, freed temporaries leave gaps between the activations that are kept
_CUDA_ON_HOST, _CUDA_ON_GPU = 1e9, 1e9  # allowances for CUDA's libraries and context, not measured

Parts = dict[str, float]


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
    host = _experts_on_machine(shape, job)
    dense = _dense_on_rank(shape, job, has_gpu)
    processes = job.local_ranks * (_PROCESS + has_gpu * _CUDA_ON_HOST)
    host["Python and libraries"] = processes
    for name, size in () if has_gpu else dense.items():
        host[name] = host.get(name, 0) + job.local_ranks * size
    gpu = dense | {"Python and libraries": _CUDA_ON_GPU} if has_gpu else {}
    if has_gpu and job.kt_expert_device != "cpu":
        host["Streaming"], gpu["Streaming"] = _streaming(shape, job)

    # Until `prepare`, every rank has all adapters and the dense part. In its saved type, that is a view of the file.
    copies = job.local_ranks if DTYPES[job.dtype] != shape.saved_as or shape.quantized_as else 1
    adapters = _FP32 * job.lora_rank * sum(layer.weights.lora for layer in shape.experts) * (job.mode == "lora")
    whole = copies * shape.dense.count * job.value_bytes
    return Estimate(host, gpu, processes + whole + max(job.local_ranks * adapters, host["Experts"]))


def _streaming(shape: Shape, job: Job) -> tuple[float, float]:
    """Return the bytes of streaming's pinned buffers on this machine, and of its working set on each GPU."""
    layer = max(shape.experts, key=lambda layer: layer.weights.count / layer.count)
    expert, storage = layer.weights.count / layer.count, job.expert_format(shape)
    group, trains = max(expert, min(STREAMED_WEIGHTS, layer.weights.count)), job.mode == "full"
    transferred = group * (_FP32 if trains else bytes_per_weight(storage))
    dequantizes = isinstance(storage, Format) and not trains
    upcast = group * (job.value_bytes + dequantizes * _DEQUANTIZING + trains * _FP32)
    rows = min(job.tokens * layer.top_k, max(STREAMED_ROWS, job.tokens * job.ranks))
    # A group's inputs, outputs and their gradients, and the sums for all of this rank's tokens.
    activations = _FP32 * (
        rows * 3 * (shape.hidden_size + layer.gate_up_size) + 2 * job.ranks * job.tokens * shape.hidden_size
    )
    pinned = IN_FLIGHT * 2 ** math.ceil(math.log2(transferred * (1 + trains)))
    return job.local_ranks * 2 * pinned, IN_FLIGHT * transferred + upcast + activations


def _experts_on_machine(shape: Shape, job: Job) -> Parts:
    weights = sum(_share(layer, job) * layer.weights.count for layer in shape.experts)
    adapters = job.lora_rank * sum(_share(layer, job) * layer.weights.lora for layer in shape.experts)
    trainable = {"frozen": 0, "lora": adapters, "full": weights}[job.mode]
    frozen = 0 if job.mode == "full" else weights
    largest = max(_share(layer, job) * layer.weights.largest for layer in shape.experts)
    kept = [_kept_by_experts(layer, shape, job) for layer in shape.experts]
    return {
        "Experts": frozen * bytes_per_weight(job.expert_format(shape)) + trainable * _FP32,
        # AdamW's step on the CPU takes one tensor at a time, and makes two more of its size.
        "Gradients and AdamW": trainable * _GRADIENT_AND_MOMENTS + (job.mode == "full") * 2 * largest * _FP32,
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


def _dense_on_rank(shape: Shape, job: Job, has_gpu: bool) -> Parts:
    trainable = {"frozen": job.lora_rank * shape.dense.lora, "lora": 0, "full": shape.dense.count}[job.mode]
    frozen = 0 if job.mode == "full" else shape.dense.count
    gathered = 0.0
    if job.ranks > 1:  # FSDP2 holds two layers whole, and whatever is outside the layers
        layers = [block.weights for block in shape.blocks]
        gathered = (shape.dense.count - sum(layers) + 2 * max(layers)) * job.value_bytes
        gathered *= 2 if job.mode == "full" else 1  # with their gradients
    slack = 1 if has_gpu else _FRAGMENTATION
    kept = [slack * _kept_by_block(block, job) for block in shape.blocks]
    loss = shape.vocab_size * _LOSS
    if job.gradient_checkpointing:  # each layer's input, and the one that is being replayed with its gradients
        per_token = slack * len(kept) * shape.hidden_size * job.value_bytes + max(loss, 2 * max(kept))
    else:
        per_token = sum(kept) + loss
    # On a GPU, AdamW's step takes all tensors at once, and makes one more of each.
    step = trainable if has_gpu else 2 * min(trainable, shape.dense.largest)
    if has_gpu and job.kt_expert_device != "cpu":  # the experts' inputs then stay on the GPU
        per_token += shape.hidden_size * job.value_bytes * (1 if job.gradient_checkpointing else len(shape.experts))
    return {
        "Other weights": (frozen * job.value_bytes + trainable * _FP32) / job.ranks + gathered,
        "Gradients and AdamW": (trainable * _GRADIENT_AND_MOMENTS + step * _FP32) / job.ranks,
        "Activations": job.tokens * per_token,
    }


def _kept_by_block(block: Block, job: Job) -> float:
    """Return the bytes for each token that one layer's dense part saves for the backward pass."""
    # Norms compute in fp32, and so do PEFT's adapters.
    kept = block.outputs * job.value_bytes + block.normed * _FP32
    if job.mode == "full":
        return kept + (block.inputs + block.normed) * job.value_bytes
    return kept + (job.mode == "frozen") * block.inputs * _FP32
