"""Unwrapping DDP and FSDP on gloo ranks: the live model must train on as if nothing had happened."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import extract_model_from_parallel
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from helpers.module_trees import Node, layout

BATCH = torch.arange(8.0).reshape(4, 2) / 8


def build(wrap=lambda module: module):
    torch.manual_seed(0)
    return nn.Sequential(wrap(nn.Linear(2, 2)), nn.Sequential(nn.Tanh(), wrap(Node(module=nn.Linear(2, 2)))))


def train(model, batch, between_steps=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        between_steps()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def own_half():
    return BATCH.chunk(2)[dist.get_rank()]


def expected_weights():
    return train(build(), BATCH).state_dict()


def train_with_ddp(case, recursive):
    if case == "inside":
        live = build(DistributedDataParallel)
    else:
        live = torch.compile(DistributedDataParallel(build()), backend="eager")
    before = layout(live)
    result = extract_model_from_parallel(live, keep_torch_compile=False, recursive=recursive)
    train(live, own_half(), lambda: extract_model_from_parallel(live, recursive=recursive))
    assert layout(live) == before
    assert_close(result.state_dict(), expected_weights())
    if dist.get_rank() == 0:  # would wait for the other rank if DDP were still on the way
        extract_model_from_parallel(live, recursive=recursive)(BATCH).sum().backward()


@pytest.mark.parametrize(("case", "recursive"), [("inside", True), ("compiled", True), ("compiled", False)])
def test_gradients_are_still_averaged_by_ddp(ranks, case, recursive):
    ranks(2).run(train_with_ddp, case, recursive)


def train_with_fsdp1(use_orig_params):
    def wrap(module):
        return FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=use_orig_params)

    live = wrap(build(wrap))
    result = extract_model_from_parallel(live, recursive=True)
    assert layout(result) == layout(build())
    train(live, own_half(), lambda: extract_model_from_parallel(live, recursive=True))
    with FullyShardedDataParallel.summon_full_params(live):
        assert_close(result.state_dict(), expected_weights())


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_goes_and_its_gathered_weights_show_in_the_result(ranks, use_orig_params):
    ranks(2).run(train_with_fsdp1, use_orig_params)


def train_with_fsdp2():
    mesh = init_device_mesh("cpu", (2,))
    live = fully_shard(build(lambda module: fully_shard(module, mesh=mesh)), mesh=mesh)
    assert Accelerator().unwrap_model(live, False, False, recursive=True) is live

    live[1][1].module = torch.compile(live[1][1].module, backend="eager")
    result = extract_model_from_parallel(live, keep_torch_compile=False, recursive=True)
    train(live, own_half())
    output = live(BATCH)
    assert_close(result(BATCH), output)
    result.reshard()
    plain = build()
    plain.load_state_dict(get_model_state_dict(result, options=StateDictOptions(full_state_dict=True)))
    assert_close(plain(BATCH), output)


def test_fully_shard_is_no_wrapper_and_still_serves_a_copied_module(ranks):
    ranks(2).run(train_with_fsdp2)
