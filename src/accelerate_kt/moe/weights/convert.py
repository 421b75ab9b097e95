"""Converting a weight into its storage format, one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from accelerate_kt.kernels.grouped_gemm import upcast_expert
from accelerate_kt.moe.weights.storage import compact_storage, local_weights, on_disk_storage
from accelerate_kt.quantization.base import QuantizedTensor, Quantizer, Weights
from accelerate_kt.quantization.registry import StorageFormat
from accelerate_kt.utils.digest import Parts, parts_at, sampled_parts
from accelerate_kt.utils.host_memory import empty_on_host


@torch.no_grad()
def convert(
    parameter: nn.Parameter, experts: range, format: StorageFormat, progress: Callable[[], object]
) -> tuple[Weights, Parts]:
    """Return this rank's `experts` as [experts, rows, columns] in `format`, and the digest of their earlier values."""
    read, on_disk, shape = _matrix_reader(parameter, experts), on_disk_storage(parameter), parameter.shape
    parts: Parts = {}

    def converted(expert: int) -> Weights:
        start, size = (expert, 0, 0)[-len(shape) :], (1, *shape[-2:])[-len(shape) :]
        if on_disk and format is on_disk.source.format:
            packed, dtype = on_disk.source.read_quantized(expert), on_disk.dtype
            parts.update(sampled_parts(lambda places: packed.sample(places[:, -2:]).to(dtype), size, start, shape))
            return packed
        values = read(expert)
        parts.update(parts_at(values[None] if len(shape) == 3 else values, start, shape))
        return format.quantize(values) if isinstance(format, Quantizer) else values

    def allocate(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return empty_on_host((len(experts), *like.shape), dtype or like.dtype)

    stack: Weights | None = None
    for index, expert in enumerate(experts):
        matrix = converted(expert)
        if isinstance(matrix, QuantizedTensor):
            stack = stack if isinstance(stack, QuantizedTensor) else matrix.map(allocate)
            require_alike(stack, matrix)
            stack.values[index], stack.scales[index] = matrix.values, matrix.scales
        else:
            assert isinstance(format, torch.dtype)
            stack = stack if isinstance(stack, Tensor) else allocate(matrix, format)
            stack[index] = matrix
        progress()
    return _no_experts(shape, format) if stack is None else stack, parts


def require_alike(first: QuantizedTensor, other: QuantizedTensor) -> None:
    """Raise unless these experts can be in one stack."""
    if (first.scales.dtype, first.scales.shape[-2:]) != (other.scales.dtype, other.scales.shape[-2:]):
        raise ValueError("The experts of one layer have different kinds of scales. Save them with one kind.")


def _matrix_reader(parameter: nn.Parameter, experts: range) -> Callable[[int], Tensor]:
    """Return a function from one of `experts` to its [rows, columns]. A weight in memory holds just those experts."""
    if on_disk := on_disk_storage(parameter):
        return on_disk.read
    held = local_weights(parameter.detach())
    if isinstance(held, QuantizedTensor) or compact_storage(parameter):
        return lambda expert: upcast_expert(held, expert - experts.start, torch.float32)
    return lambda expert: held[expert - experts.start]


def _no_experts(shape: torch.Size, format: StorageFormat) -> Weights:
    """Return the [0, rows, columns] of a rank that holds none of a layer's experts."""
    if isinstance(format, torch.dtype):
        return torch.empty(0, *shape[-2:], dtype=format, device="cpu")
    empty = torch.empty(0, *shape[-2:], dtype=torch.uint8, device="cpu")
    return QuantizedTensor(format, empty, empty, shape[-1], 1, 1)
