"""The padded `gather_object` and `broadcast_object_list`, on gloo ranks."""

import os
import random
import threading
import warnings

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from accelerate.utils import DistributedType, broadcast_object_list, gather_object
from accelerate.utils.operations import DistributedOperationException

from helpers.traffic import Traffic, payload_sizes

SWITCH = "ACCELERATE_PAD_OBJECT_COLLECTIVES"


def start(switch="1"):
    os.environ[SWITCH] = switch
    return PartialState(cpu=True).process_index


def assert_still_in_step():
    state = PartialState()
    assert gather_object([state.process_index]) == list(range(state.num_processes))


def random_object(generator, depth=0):
    kind = generator.randrange(9 if depth < 3 else 6)
    if kind < 6:
        size = round(10 ** generator.uniform(0, 4)) - 1
        integer = generator.getrandbits(90) - 2**89
        return [None, integer, generator.random(), "é" * size, generator.randbytes(size), bytes(size)][kind]
    items = [random_object(generator, depth + 1) for _ in range(generator.randrange(4))]
    return [items, tuple(items), dict(enumerate(items))][kind - 6]


def send_random_objects(switch):
    rank, size = start(switch), PartialState().num_processes
    generator = random.Random(0)
    for _ in range(60):
        lists = [[random_object(generator) for _ in range(generator.randint(1, 3))] for _ in range(size)]
        assert gather_object(lists[rank]) == [item for items in lists for item in items]
        source = generator.randrange(size)
        objects = list(lists[source]) if rank == source else [None] * len(lists[source])
        assert broadcast_object_list(objects, from_process=source) is objects
        assert objects == lists[source]


@pytest.mark.parametrize(("size", "switch"), [(2, "0"), (2, "1"), (3, "1")])
def test_random_objects_survive_both_collectives(ranks, size, switch):
    ranks(size).run(send_random_objects, switch)


def observe_details(switch):
    rank = start(switch)
    gathered = [gather_object(items) for items in [(rank, rank + 10), range(rank), {rank: "value"}, "ab", []]]
    own = [rank]
    objects = broadcast_object_list([own, own, torch.tensor([2**40 + rank])], 1)
    with pytest.raises(TypeError, match="not iterable"):
        gather_object(rank)
    return gathered, objects[0] is own, objects[0] is objects[1], objects[2].item()


def test_results_equal_the_unpadded_ones_down_to_flattening_and_identity(ranks):
    padded = ranks(2).run(observe_details, "1")
    assert padded == ranks(2).run(observe_details, "0")
    assert padded[0][0][0] == [0, 10, 1, 11]


def send_sizes(sizes):
    rank = start()
    for size in sizes:
        payload = random.Random(size).randbytes(size)
        assert gather_object([payload] if rank == 1 else []) == [payload]
        assert broadcast_object_list([payload if rank == 1 else None], 1) == [payload]
    assert broadcast_object_list([]) == []


def test_lengths_around_every_size_arrive_whole_from_very_unequal_ranks(ranks):
    # Pickle adds between 15 and 22 bytes, so these lengths fall on both sides of each power of two.
    ranks(2).run(send_sizes, [0, *(2**power - less for power in range(5, 16) for less in range(12, 26))])


def test_100_megabytes(ranks):
    ranks(2).run(send_sizes, [100_000_000])


def measure(switch, collective, sizes):
    start(switch)
    calls = []
    for size in sizes:
        with Traffic() as traffic:
            collective([bytes(size)])
        calls.append((traffic.shapes, traffic.bytes))
    return calls


def test_1000_payloads_take_few_shapes_and_each_at_most_twice_the_bytes(ranks):
    shapes = set()
    for seed, collective in enumerate([gather_object, broadcast_object_list]):
        sizes = [10, 10**6, *payload_sizes(498, seed)]
        padded, unpadded = (ranks(2).run(measure, switch, collective, sizes)[0] for switch in "10")
        assert all(0 < ours <= 2 * exact for (_, ours), (_, exact) in zip(padded, unpadded, strict=True))
        shapes.update(*(used for used, _ in padded))
    assert len(shapes) <= 10
    assert all(dtype == torch.uint8 and length.bit_count() == 1 for (length,), dtype in shapes)


def record_pieces():
    rank = start()
    torch.set_warn_always(True)  # torch gives most of its warnings once per process
    try:
        with warnings.catch_warnings(), Traffic(lambda tensor: tensor.numpy().tobytes()) as traffic:
            warnings.simplefilter("error")
            gather_object([b"\xff" * 4000])  # leaves memory behind that is not zero
            traffic.sent.clear()
            gather_object([b"\xff" * (2100 if rank == 0 else 1)])
            broadcast_object_list([b"\xff" * 2100])
    finally:
        torch.set_warn_always(False)
    return traffic.sent


def test_padding_is_zeros_and_nothing_warns(ranks):
    for _, gathered, _, broadcast in ranks(2).run(record_pieces):
        assert gathered[2200:] == broadcast[2200:] == bytes(4096 - 2200)


def fail_alike(case):
    rank = start()
    calls = {
        "lock in gather": lambda: gather_object([threading.Lock() if rank == 1 else 0]),
        "lambda in broadcast": lambda: broadcast_object_list([lambda: 0], 1),
        "too large": lambda: gather_object([bytes(2**31) if rank == 1 else 0]),
        "shorter list": lambda: broadcast_object_list([0] * (2 - rank)),
        "longer list": lambda: broadcast_object_list([0] * (2 + rank)),
        "no such source": lambda: broadcast_object_list([0], 2 * rank),
        "different sources": lambda: broadcast_object_list([0], rank),
        "different calls": lambda: (gather_object, broadcast_object_list)[rank]([0]),
    }
    with pytest.raises(DistributedOperationException) as error:
        calls[case]()
    assert_still_in_step()
    return str(error.value)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("lock in gather", "rank 1: its object cannot be pickled (TypeError: cannot pickle '_thread.lock'"),
        ("lambda in broadcast", "rank 1: its object cannot be pickled"),
        ("too large", "rank 1: its pickle is over the limit of 2,147,483,648 bytes"),
        ("shorter list", "lengths [2, 1]"),
        ("longer list", "lengths [2, 3]"),
        ("no such source", "rank 1: from_process is 2. Pass a rank from 0 to 1"),
        ("different sources", "['broadcast from 0', 'broadcast from 1']"),
        ("different calls", "['gather', 'broadcast from 0']"),
    ],
)
def test_every_rank_gets_the_error_and_can_go_on(ranks, case, message):
    for error in ranks(2).run(fail_alike, case):
        assert message in error


class HostCalledNeuron(str):
    """A name that torch reads as the CPU, and Accelerate as a Neuron device."""

    type = "neuron"


def largest_tensors(switch, on_neuron, distributed_type=DistributedType.MULTI_CPU):
    rank = start(switch)
    PartialState().distributed_type = distributed_type
    if on_neuron:
        PartialState().device = HostCalledNeuron("cpu")
    with Traffic() as gathering:
        assert gather_object((bytes(600), rank)) == [bytes(600), 0, bytes(600), 1]
    with Traffic() as broadcasting:
        assert broadcast_object_list([bytes(600 + rank)], 1) == [bytes(601)]
    return [max(size for _, _, size in traffic.sent) for traffic in (gathering, broadcasting)]


@pytest.mark.parametrize(
    ("switch", "on_neuron", "padded"), [("", True, True), ("", False, False), ("0", True, False), ("1", False, True)]
)
def test_padding_is_on_for_neuron_unless_the_switch_says_otherwise(ranks, switch, on_neuron, padded):
    for size in ranks(2).run(largest_tensors, switch, on_neuron)[0]:
        assert size == 1024 if padded else 600 < size < 700


def test_padding_works_under_fsdp(ranks):
    assert ranks(2).run(largest_tensors, "1", False, DistributedType.FSDP)[0] == [1024, 1024]


def test_a_misspelled_switch_is_named():
    start("sometimes")
    with pytest.raises(ValueError, match=f"{SWITCH} is 'sometimes'. Set it to 1 or 0"):
        gather_object([0])


def test_one_process_gets_its_own_objects_back():
    start()
    objects = [threading.Lock()]
    assert gather_object(objects) is objects
    assert broadcast_object_list(objects) is objects


def dispatch_batches():
    start()
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(7), batch_size=2))
    with Traffic() as traffic:
        names = [name for batch in loader for name in accelerator.gather_for_metrics([f"#{n}" for n in batch])]
    return names, {shape[0] for shape, dtype in traffic.shapes if dtype == torch.uint8}


def test_upstreams_own_callers_are_padded_too(ranks):
    for names, sizes in ranks(2).run(dispatch_batches):
        assert names == [f"#{n}" for n in range(7)]
        assert sizes == {16, 256}
