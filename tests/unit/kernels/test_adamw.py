"""The lean optimizer's arithmetic, compiled and in torch, against AdamW in fp32."""

import random

import pytest
import torch

from accelerate_kt.kernels import bindings
from accelerate_kt.kernels.adamw import BLOCK, Adam, Moments, adamw_step, add_stochastically, decode, encode


@pytest.fixture(params=["compiled", "torch"])
def either(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(bindings, "library", lambda: None)


def zeros(experts, size):
    codes = (torch.zeros(experts, size, dtype=dtype) for dtype in (torch.int8, torch.uint8))
    return Moments(*codes, torch.zeros(experts, -(-size // BLOCK), 2, dtype=torch.bfloat16))


def run(start, grads, seed=0, **options):
    weights, moments = start.clone(), zeros(*start.shape)
    for step, grad in enumerate(grads, 1):
        adamw_step(weights, grad, moments, Adam.at(step, **options), seed + 1000 * step)
    return weights, moments


def exact(start, grads, **options):
    optimizer = torch.optim.AdamW([weights := start.float().requires_grad_()], **options)
    for grad in grads:
        weights.grad = grad.float()
        optimizer.step()
    return weights.detach(), optimizer.state[weights]


@pytest.mark.parametrize("seed", range(6))
def test_updates_follow_adamw_whatever_the_gradients_sizes(either, seed):
    pick, shape = random.Random(seed).choice, (3, [1, 255, 700, 1024, 4099, 300][seed])
    options = {"lr": 1e-2, "betas": pick([(0.9, 0.999), (0.99, 0.95), (0.0, 0.9)]), "eps": pick([1e-8, 1e-12])}
    options |= {"weight_decay": pick([0, 0.5]), "maximize": pick([False, True])}
    torch.manual_seed(seed)
    sizes, trend, start = 10 ** (-4 * torch.rand(shape) - 2), torch.randn(shape), (torch.randn(shape) / 50).bfloat16()
    grads = [((trend + torch.randn(shape)) * sizes).bfloat16() for _ in range(30)]
    ours, theirs = run(start, grads, **options)[0].float() - start, exact(start, grads, **options)[0] - start
    assert (ours - theirs).norm() < 0.06 * theirs.norm()


def test_updates_far_below_bf16s_resolution_add_up(either):
    options = {"lr": 1e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    start = torch.full((2, 2**15), 0.1).bfloat16()  # whose neighbors are 49 steps away
    moved = start.float() - run(start, [torch.ones_like(start)] * 20, **options)[0]
    assert moved.mean() == pytest.approx(20 * 1e-5, rel=0.02)


def test_the_second_moment_decays_although_each_step_is_below_its_resolution():
    options = {"lr": 0.0, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    first = torch.rand(1, 4096).add(0.5).bfloat16()
    later = torch.zeros_like(first).index_fill_(1, torch.arange(0, 4096, BLOCK), 0.1)  # which holds the scales up
    moments, second = run(first, grads := [first, *[later] * 700], **options)[1], torch.empty(1, 4096)
    decode(moments, torch.empty(1, 4096), second)
    assert (second / exact(first, grads, **options)[1]["exp_avg_sq"]).sqrt().mean() == pytest.approx(1, abs=0.02)


def test_results_depend_on_neither_threads_nor_the_split_and_hardly_on_the_kernel(monkeypatch):
    options = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
    start, *grads = torch.randn(4, 3, 70_001, generator=torch.Generator().manual_seed(0)).bfloat16()
    torch.set_num_threads(3)
    whole = run(start, grads, **options)[0]
    torch.set_num_threads(1)
    assert torch.equal(run(start[1:], [grad[1:] for grad in grads], seed=1, **options)[0], whole[1:])
    assert not torch.equal(run(start, grads, seed=1, **options)[0], whole)
    monkeypatch.setattr(bindings, "library", lambda: None)
    assert (run(start, grads, **options)[0] != whole).float().mean() < 1e-3


def test_no_gradient_moves_nothing_and_nan_shows(either):
    options = {"lr": 1.0, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    start = torch.randn(1, 600).bfloat16()
    grad = torch.zeros_like(start)
    grad[0, 0], grad[0, 599] = 1, torch.nan
    weights = run(start, [grad] * 3, **options)[0]
    assert torch.equal(weights[0, 1:512], start[0, 1:512]) and weights[0, 599].isnan()


def test_small_terms_are_not_rounded_away(either):
    sums = torch.ones(2, 20_003).bfloat16()
    for count in range(15):
        add_stochastically(sums, torch.full_like(sums, 2**-10), count * 100)
    assert (sums.float() - 1).mean() == pytest.approx(15 * 2**-10, rel=0.02)


def test_stored_moments_keep_their_meaning():
    """Checkpoints hold these codes."""
    codes = torch.tensor([[127, -64, 1]], dtype=torch.int8), torch.tensor([[255, 247, 0]], dtype=torch.uint8)
    moments, (first, second) = Moments(*codes, torch.tensor([[[2**-7, 4.0]]]).bfloat16()), torch.empty(2, 1, 3)
    decode(moments, first, second)
    assert second.sqrt().tolist() == [[4, 3, 4 * 2**-16 * 17 / 16]]
    assert first.tolist() == [[4 * 127 / 128, -1.5, 4 * 2**-16 * 17 / 16 / 128]]
    encode(again := zeros(1, 3), first, second, 0)
    assert all(map(torch.equal, again, moments))
