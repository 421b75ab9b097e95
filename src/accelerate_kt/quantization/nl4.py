"""Four bits that choose among 16 unevenly spaced levels, with a scale for each group of a row."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_kt.quantization.base import QuantizedTensor, Quantizer, in_groups, nibbles, pack_nibbles

# Fitted to normally distributed weights by Lloyd's algorithm, under the search below. kernels/csrc/dequantize.h has
# them too, and resumed jobs depend on them.
LEVELS = (-127, -103, -81, -63, -49, -35, -23, -11, 0, 12, 23, 36, 49, 63, 80, 101)
_STRETCHES = (0.8, 0.84, 0.88, 0.94, 0.975, 1.01, 1.045, 1.08)  # where a group's largest weight may land, of -127
_GROUP = 32
_STEPS = 255  # from zero to a group's largest weight
_CHUNK = 2**15  # groups: few enough to stay in the cache, and enough for torch to use several threads


class Nl4(Quantizer):
    """Non-linear four-bit values, with a bf16 scale for every 32."""

    name = element = "nl4"
    bytes_per_weight = 1 / 2 + 2 / _GROUP

    def unpack(self, values: Tensor) -> Tensor:
        codes = nibbles(values)
        return _levels_on(values.device).index_select(0, codes.flatten().int()).view(codes.shape)

    def quantize(self, weights: Tensor) -> QuantizedTensor:
        groups = in_groups(weights, _GROUP)
        codes, scales = zip(*map(_fit, groups.view(-1, _GROUP).split(_CHUNK)), strict=True)
        values = torch.cat(codes).view(*groups.shape[:-2], groups.shape[-2] * _GROUP // 2)
        return QuantizedTensor(self, values, torch.cat(scales).view(groups.shape[:-1]), weights.shape[-1], 1, _GROUP)


def _fit(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize [groups, 32], in place, with the stretch and scale of least squared error. Returns bytes and scales.

    Weights are first rounded to small integers. The sums that compare the stretches are then read from a table, and
    are exact, so every CPU makes the same choice.
    """
    nearest, terms = _tables()
    low, high = groups.amin(-1), groups.amax(-1)
    step = torch.where(high > -low, high, low) / -_STEPS  # the largest weight becomes negative, whatever its sign
    places = groups.div_(torch.where(step == 0, 1, step)[:, None]).add_(_STEPS + 0.5).nan_to_num_(0, 0, 0)
    places = places.clamp_(0, 2 * _STEPS).int()
    products, squares = F.embedding_bag(places, terms, mode="sum").chunk(2, -1)
    slopes = products / squares.clamp(min=1)
    best = (slopes * products).argmax(-1, keepdim=True)
    codes = nearest.index_select(0, places.add_(best.int() * (2 * _STEPS + 1)).flatten())
    return pack_nibbles(codes), (slopes.gather(-1, best)[:, 0] * step).bfloat16()


@functools.cache
def _tables() -> tuple[Tensor, Tensor]:
    """For each rounded weight and each stretch, return the nearest level's code and its terms of a least-squares fit.

    The codes are [stretches * weights]. The terms, weight times level and then level squared, are [weights, 16].
    """
    with torch.device("cpu"):
        levels, weights = torch.tensor(LEVELS).double(), torch.arange(-_STEPS, _STEPS + 1).double()
        stretched = weights * torch.tensor(_STRETCHES, dtype=torch.float64)[:, None] * (-LEVELS[0] / _STEPS)
    codes = torch.bucketize(stretched, (levels[1:] + levels[:-1]) / 2)
    terms = torch.cat([levels[codes] * weights, levels[codes] ** 2])
    return codes.flatten().to(torch.int8), terms.T.float().contiguous()


@functools.cache
def _levels_on(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)
