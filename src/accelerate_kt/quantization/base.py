"""A quantized tensor in any format, the interface of a format, and helpers for writing one."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

Shape = Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Quantized matrices, [..., rows, columns], with the little of a tensor's interface that the engine needs."""

    format: "Format"
    values: Tensor  # uint8 [..., rows, bytes]
    scales: Tensor  # [..., blocks down, blocks across]. Blocks at the edges may be partial.
    columns: int
    block_rows: int
    block_columns: int
    is_transposed: bool = False  # then it stands for [..., columns, rows]

    @property
    def shape(self) -> torch.Size:
        *stack, rows, _ = self.values.shape
        return torch.Size([*stack, self.columns, rows] if self.is_transposed else [*stack, rows, self.columns])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @property
    def mT(self) -> "QuantizedTensor":
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | None) -> "QuantizedTensor":
        return self.map(lambda tensor: tensor[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """Apply a change of device or of leading dimensions to both the values and the scales."""
        return dataclasses.replace(self, values=change(self.values), scales=change(self.scales))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Dequantize in torch, on any device, in a few operations that write about three times the result's bytes."""
        rows, width = self.values.shape[-2], min(self.block_columns, self.columns)
        # The product is computed in fp32, and rounded once as it is written.
        product = self.format.product_dtype(self.scales)
        rounded = dtype if dtype.itemsize < product.itemsize else product
        numbers = self.format.numbers(self.values, rounded)[..., : self.columns]
        if rest := -self.columns % width:
            numbers = torch.nn.functional.pad(numbers, (0, rest))
        numbers, scales = numbers.unflatten(-1, (-1, width)), self.format.unpack_scales(self.scales)
        scales = (scales.repeat_interleave(self.block_rows, -2) if self.block_rows > 1 else scales)[..., :rows, :, None]
        products = numbers if numbers.dtype == rounded else torch.empty_like(numbers, dtype=rounded)
        weights = torch.mul(numbers, scales, out=products).flatten(-2)[..., : self.columns].to(dtype)
        return weights.mT if self.is_transposed else weights

    def sample(self, places: Tensor) -> Tensor:
        """Dequantize only the values of one matrix at `places` [count, 2], each a row and a column, as fp32."""
        rows, columns = (places.flip(1) if self.is_transposed else places).unbind(1)
        per_byte = self.format.unpack(self.values[:1, :1]).shape[-1]
        numbers = self.format.unpack(self.values[rows, columns // per_byte][:, None])
        scales = self.format.unpack_scales(self.scales)[rows // self.block_rows, columns // self.block_columns]
        weights = numbers.gather(1, (columns % per_byte)[:, None])[:, 0] * scales
        return weights.to(self.format.product_dtype(self.scales)).float()


Weights = Tensor | QuantizedTensor


def concatenate_rows(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Join matrices along their rows. If a part ends inside a block, blocks get fewer rows and their scales repeat."""
    first, heights = parts[0], [part.values.shape[-2] for part in parts]
    if len({(part.block_columns, part.scales.dtype) for part in parts}) > 1:
        raise ValueError("The projections of one expert have different kinds of scales. Save them with one kind.")
    block_rows = math.gcd(*(part.block_rows for part in parts), *heights[:-1])
    scales = [
        part.scales.repeat_interleave(part.block_rows // block_rows, -2)[..., : -(-rows // block_rows), :]
        for part, rows in zip(parts, heights, strict=True)
    ]
    values = torch.cat([part.values for part in parts], -2)
    return dataclasses.replace(first, values=values, scales=torch.cat(scales, -2), block_rows=block_rows)


class Format(ABC):
    """A quantization format: numbers of few bits, with a scale for each block of them."""

    name: ClassVar[str]
    element: ClassVar[str]  # what the C++ kernel calls these numbers. With a name that it lacks, torch dequantizes.
    scale_element: ClassVar[str | None] = None  # the same for its scales, if their dtype does not say
    bytes_per_weight: float

    @abstractmethod
    def unpack(self, values: Tensor) -> Tensor:
        """Turn uint8 [..., bytes] into the unscaled numbers, as fp32 [..., columns or more]."""

    def numbers(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Like `unpack`, but quickly and as `dtype`, which holds them exactly. Such a result is a new tensor."""
        words = _unpacked_bytes(type(self), dtype, values.device, self.unpack).index_select(0, values.flatten().int())
        return words.view(values.shape).view(dtype)

    def unpack_scales(self, scales: Tensor) -> Tensor:
        """Turn the stored scales into fp32 factors, [..., blocks down, blocks across]. A byte is an E8M0 exponent."""
        return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()

    def product_dtype(self, scales: Tensor) -> torch.dtype:
        """Return the type to which a number times its scale is rounded."""
        return torch.float32


_tables: dict[tuple[type, torch.dtype, torch.device], Tensor] = {}


def _unpacked_bytes(kind: type, dtype: torch.dtype, device: torch.device, unpack: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the numbers that each of the 256 bytes stands for in a format, as one integer for each byte."""
    if (kind, dtype, device) not in _tables:
        numbers = unpack(torch.arange(256, device="cpu").to(torch.uint8)[:, None]).to(dtype).contiguous()
        word = {2: torch.int16, 4: torch.int32, 8: torch.int64}[numbers.nbytes // 256]
        _tables[kind, dtype, device] = numbers.view(word).flatten().to(device)
    return _tables[kind, dtype, device]


class Quantizer(Format):
    """A format into which weights can be quantized as they load."""

    @abstractmethod
    def quantize(self, weights: Tensor) -> QuantizedTensor:
        """Quantize [..., rows, columns]."""


class CheckpointFormat(Format):
    """A format of published checkpoints, which store a weight as several tensors."""

    # Each way to name those tensors: suffixes of the weight's name. One that starts with a dot replaces `.weight`.
    spellings: tuple[tuple[str, ...], ...]
    dtypes: tuple[torch.dtype, ...]  # that the first tensor may have

    def find(self, first: str, keys: Container[str]) -> tuple[str, list[str]] | None:
        """If the tensor `first` and some of `keys` make up a weight, return its name and all their keys."""
        for suffixes in self.spellings:
            name = first.removesuffix(suffixes[0])
            parts = [(name.removesuffix(".weight") if suffix[:1] == "." else name) + suffix for suffix in suffixes]
            if parts[0] == first and all(part in keys for part in parts):
                return name, parts
        return None

    @abstractmethod
    def shape(self, packed: Shape) -> Shape:
        """Return the weight's shape, given that of the first tensor."""

    @abstractmethod
    def view(self, *stored: Tensor) -> QuantizedTensor:
        """View the stored tensors, in the order of `spellings`, in the shape that an unquantized checkpoint has."""


def require_settings(settings: Mapping[str, Any], **allowed: Sequence[object]) -> None:
    """Raise unless each named key of a `quantization_config` has one of its allowed values."""
    for name, values in allowed.items():
        if (value := settings.get(name) or None) not in values:
            raise ValueError(f"`{name}` is {value!r}, and only {values[0]!r} can be read")


def require_scales(scales: Tensor, shape: Shape, is_right_type: bool) -> None:
    """Raise unless the scales have this shape and the right type."""
    if scales.shape != tuple(shape) or not is_right_type:
        raise _misfit(scales)


def in_grid(scales: Tensor, shape: Shape, blocks: Sequence[tuple[int, int]]) -> tuple[Tensor, tuple[int, int]]:
    """Return the scales of a weight [..., rows, columns] as [..., blocks down, blocks across], and the block's size.

    That is the first of `blocks` that fits. Publishers leave out dimensions of size one, or give one scale for a stack.
    """
    *stack, rows, columns = shape
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    is_right_type = scales.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
    for block in blocks if is_right_type else ():
        grid = (*stack, -(-rows // block[0]), -(-columns // block[1]))
        if [size for size in grid if size != 1] == list(scales.squeeze().shape):
            return scales.reshape(grid), block
        if scales.numel() == 1 and block == (rows, columns):
            return scales.reshape(()).expand(grid).contiguous(), block
    raise _misfit(scales)


def _misfit(scales: Tensor) -> ValueError:
    return ValueError(f"its scales are {scales.dtype} {list(scales.shape)}, which does not fit the format")


def in_groups(weights: Tensor, size: int) -> Tensor:
    """Copy [..., columns] into fp32 [..., groups, size]. Zeros fill up the last group."""
    groups = weights.new_zeros(*weights.shape[:-1], -(-weights.shape[-1] // size) * size, dtype=torch.float32)
    groups[..., : weights.shape[-1]] = weights
    return groups.unflatten(-1, (-1, size))


def nibbles(values: Tensor) -> Tensor:
    """Split uint8 [..., bytes] into [..., 2 * bytes] four-bit codes, the low half of each byte first."""
    return torch.stack([values & 15, values >> 4], -1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Join int8 [..., 2 * bytes] four-bit codes into uint8 [..., bytes], as `nibbles` splits them."""
    pairs = codes.view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)
