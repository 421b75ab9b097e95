"""AdamW on bf16 weights with 8-bit moments, and bf16 sums: in the C++ kernel where that can, and otherwise in torch.

Everything is rounded stochastically, so that no update is lost on average. The noise is a hash of a seed, the expert's
number and a value's place, so results do not depend on threads or ranks.

Each block of 256 values of an expert has two bf16 scales. The second moment is stored as its square root, in a float of
four exponent and four mantissa bits, times a power of two: any other scale would shift the grid at each step, and add
noise. The first is stored as its ratio to that stored root, in an int8. An update is proportional to this ratio, so it
is precise however much the gradients differ in size.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_kt.kernels import bindings
from accelerate_kt.quantization.base import in_groups

BLOCK = 256
BYTES_PER_WEIGHT = 2 + 2 + 2 + 4 / BLOCK  # a weight, its gradient, two moments, and their scales
_LOWEST_ROOT = (127 << 4) - 255  # the bits of the float that code 0 stands for, shifted right by 19
_AT_ONCE = 2**16  # values, in torch
_WORD = 2**32 - 1


class Moments(NamedTuple):
    """AdamW's two moments for weights [experts, size]."""

    ratios: Tensor  # int8 [experts, size]
    roots: Tensor  # uint8 [experts, size]
    scales: Tensor  # bf16 [experts, blocks, 2]: of the ratios, and of the roots


class Adam(NamedTuple):
    """The factors of one step, in the order of the C++ struct."""

    beta1: float
    gain1: float  # of the gradient in the first moment
    beta2: float
    gain2: float
    eps: float
    decay: float  # the share of a weight that it loses
    step_size: float
    correction: float  # of the second moment's root

    @classmethod
    def at(
        cls, step: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float, maximize: bool = False
    ) -> "Adam":
        """Compute the factors of a step, counted from 1, from `torch.optim.AdamW`'s arguments."""
        beta1, beta2 = betas
        gain1, correction = (beta1 - 1 if maximize else 1 - beta1), 1 / math.sqrt(1 - beta2**step)
        return cls(beta1, gain1, beta2, 1 - beta2, eps, lr * weight_decay, lr / (1 - beta1**step), correction)


def adamw_step(weights: Tensor, grads: Tensor, moments: Moments, adam: Adam, seed: int) -> None:
    """Update bf16 `weights` [experts, size] and their moments in place. Expert `e` draws its noise from `seed + e`."""
    if bindings.supports(torch.float32, weights, grads):
        return bindings.adamw_step(weights, grads, *moments, adam, seed & _WORD)
    for place, blocks, counters in _pieces(weights, seed):
        weight, grad, noise = weights[place].float(), grads[place].float(), _mixed(counters)
        first, root = _decoded(moments, place, blocks)
        first = first * adam.beta1 + grad * adam.gain1
        root = (root * root * adam.beta2 + grad * grad * adam.gain2).sqrt()
        update = first * adam.step_size / (root * adam.correction + adam.eps)
        weights[place] = _rounded(weight - (weight * adam.decay + update), noise)
        _encode(moments, place, blocks, first, root, noise)
    return None


def add_stochastically(sums: Tensor, terms: Tensor, seed: int) -> None:
    """Add `terms` to `sums`, both bf16 [experts, size]. The noise depends on the sum too, so a seed can be reused."""
    if bindings.supports(torch.float32, sums, terms):
        return bindings.add_stochastically(sums, terms, seed & _WORD)
    for place, _, counters in _pieces(sums, seed):
        total = sums[place].float() + terms[place].float()
        sums[place] = _rounded(total, _mixed(counters ^ (total.view(torch.int32).long() & _WORD)))
    return None


def encode(moments: Moments, first: Tensor, second: Tensor, seed: int) -> None:
    """Set `moments` from AdamW's `exp_avg` and `exp_avg_sq`, each [experts, size]."""
    for place, blocks, counters in _pieces(first, seed):
        _encode(moments, place, blocks, first[place].float(), second[place].float().sqrt(), _mixed(counters))


def decode(moments: Moments, first: Tensor, second: Tensor) -> None:
    """Set AdamW's `exp_avg` and `exp_avg_sq`, each [experts, size], from `moments`."""
    for place, blocks, _ in _pieces(first, 0):
        first[place], root = _decoded(moments, place, blocks)
        second[place] = root * root


_Place = tuple[int, slice]  # an expert, and some of its values or blocks


def _pieces(values: Tensor, seed: int) -> Iterator[tuple[_Place, _Place, Tensor]]:
    """Cut [experts, size] into small pieces. Yields the place of each, that of its blocks, and its noise's counters."""
    experts, size = values.shape
    for expert in range(experts):
        first = _mixed(torch.tensor((seed + expert) & _WORD, device="cpu"))
        for start in range(0, size, _AT_ONCE):
            stop = min(start + _AT_ONCE, size)
            counters = (first + torch.arange(start, stop, device="cpu")) & _WORD
            yield (expert, slice(start, stop)), (expert, slice(start // BLOCK, -(-stop // BLOCK))), counters


def _mixed(words: Tensor) -> Tensor:
    """Hash 32-bit words, which are held in int64."""
    words = (words ^ words >> 16) * 0x7FEB352D & _WORD
    words = (words ^ words >> 15) * 0x846CA68B & _WORD
    return words ^ words >> 16


def _rounded(values: Tensor, noise: Tensor) -> Tensor:
    """Round fp32 `values` to bf16, away from zero if the noise's low half and their own carry."""
    return ((values.view(torch.int32) + (noise & 0xFFFF).int()) >> 16).short().view(torch.bfloat16)


def _bounds(values: Tensor, factor: float = 1) -> Tensor:
    """Return the next bf16 at or above each block's largest value times `factor`."""
    return _rounded(in_groups(values, BLOCK).amax(1) * factor, torch.tensor(0xFFFF, device="cpu"))


def _spread(scales: Tensor, count: int) -> Tensor:
    return scales.float().repeat_interleave(BLOCK)[:count]


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales > 0, 1 / scales, 0)


def _roots(codes: Tensor, scales: Tensor) -> Tensor:
    return ((codes.int() + _LOWEST_ROOT) << 19).view(torch.float32) * scales


def _decoded(moments: Moments, place: _Place, blocks: _Place) -> tuple[Tensor, Tensor]:
    """Return the first moment, and the root of the second."""
    ratio_scales, root_scales = (_spread(each, len(moments.roots[place])) for each in moments.scales[blocks].unbind(1))
    root = _roots(moments.roots[place], root_scales)
    return moments.ratios[place] * ratio_scales * root, root


def _encode(moments: Moments, place: _Place, blocks: _Place, first: Tensor, root: Tensor, noise: Tensor) -> None:
    root_scales = ((_bounds(root).view(torch.int16) + 0x7F) & -0x80).view(torch.bfloat16)
    scales = _spread(root_scales, len(root))
    codes = (((root * _inverse(scales)).view(torch.int32) + (noise >> 16 << 3)) >> 19) - _LOWEST_ROOT
    moments.roots[place] = codes.clamp_(0, 255)
    ratios = torch.where(scales > 0, first / _roots(codes, scales), 0)
    ratio_scales = _bounds(ratios.abs(), 1 / 127)
    ratio_scales[ratio_scales < 2**-40] = 0  # or an unused expert would decay into slow subnormal numbers
    offsets = ((noise * 0x9E3779B1 & _WORD) >> 16).float() * 2**-16 + 128
    moments.ratios[place] = ((ratios * _inverse(_spread(ratio_scales, len(root))) + offsets).int() - 128).clamp(max=127)
    moments.scales[blocks] = torch.stack([ratio_scales, root_scales], 1)
