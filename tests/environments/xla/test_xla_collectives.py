"""Collectives between two ranks whose tensors live on real XLA devices."""

import os

import pytest
import torch
from accelerate import PartialState
from accelerate.utils import (
    DistributedType,
    broadcast,
    broadcast_object_list,
    gather,
    gather_object,
    operations,
    pad_across_processes,
)
from torch.testing import assert_close

from helpers.traffic import payload_sizes
from helpers.xla_link import compilations, linked


def count_compilations(kind, sizes, collectives=(gather_object, broadcast_object_list)):
    os.environ["ACCELERATE_PAD_OBJECT_COLLECTIVES"] = "1"
    gather_objects, broadcast_objects = collectives
    before = compilations()
    with linked(kind) as state:
        rank = state.process_index
        for size in sizes:
            payloads = [b"a" * (size // 3), b"b" * size]
            assert gather_objects([payloads[rank]]) == payloads
            assert broadcast_objects([payloads[rank]], size % 2) == [payloads[size % 2]]
    return compilations() - before


@pytest.mark.parametrize("kind", [DistributedType.MULTI_NEURON, DistributedType.XLA])
def test_nothing_is_compiled_after_a_sizes_first_use(ranks, kind):
    one_of_each_size = [4**exponent // 2 + source for exponent in range(2, 11) for source in (0, 1)]
    assert 0 < max(ranks(2).run(count_compilations, kind, one_of_each_size)) <= 3 * 9  # gather, send and receive
    assert ranks(2).run(count_compilations, kind, payload_sizes(40)) == [0, 0]
    ranks(2).close()  # the next test must not find these graphs compiled


def count_upstreams_compilations():
    collectives = operations._neuron_gather_object.__wrapped__, operations._neuron_broadcast_object_list.__wrapped__
    count_compilations(DistributedType.MULTI_NEURON, [100], collectives)
    return count_compilations(DistributedType.MULTI_NEURON, range(200, 210), collectives)


def test_the_count_does_see_upstream_compile_for_every_length(ranks):
    assert min(ranks(2).run(count_upstreams_compilations)) >= 10


def send_objects_without_a_link():
    os.environ["ACCELERATE_PAD_OBJECT_COLLECTIVES"] = "1"
    del os.environ["ACCELERATE_USE_CPU"]
    assert PartialState().distributed_type == DistributedType.XLA
    return gather_object((1, "two")), broadcast_object_list([{"three": 3}])


def test_the_switch_works_in_the_state_that_accelerate_detects_for_xla(ranks):
    assert ranks(1).run(send_objects_without_a_link) == [([1, "two"], [{"three": 3}])]


def broadcast_nested():
    with linked(DistributedType.XLA) as state:
        value = torch.full((2,), state.process_index, device=state.device)
        return broadcast({"list": [value, (value + 10,)], "bool": value > 0}, from_process=1)


def test_a_nested_broadcast_sends_the_chosen_ranks_values(ranks):
    ones = torch.ones(2, dtype=torch.long)
    assert_close(ranks(2).run(broadcast_nested), [{"list": [ones, (ones + 10,)], "bool": ones > 0}] * 2)


def pad_and_gather():
    with linked(DistributedType.XLA) as state:
        rank = state.process_index
        data = {
            "mask": torch.ones(1 + rank, dtype=torch.bool, device=state.device),
            "strided": torch.arange(4, device=state.device)[rank::2],
            "empty": torch.empty(0, 3, device=state.device),
        }
        in_own_order = dict(sorted(data.items(), reverse=rank == 1))
        return {key: value.cpu() for key, value in gather(pad_across_processes(in_own_order)).items()}


def test_bool_strided_and_empty_tensors_are_padded_and_gathered(ranks):
    mask, strided = torch.tensor([True, False, True, True]), torch.tensor([0, 2, 1, 3])
    assert_close(ranks(2).run(pad_and_gather), [{"mask": mask, "strided": strided, "empty": torch.empty(0, 3)}] * 2)
